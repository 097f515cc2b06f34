// The weight gradient of pixels.cuh. For each kernel row, G[i, j] = sum over units and their rows of x[i] * dy[j], and
// tap s has the sum of G along its diagonal i - j = s.
//
// The units are the K side of the MMA. A block owns one kernel frame, and keeps its sums in registers through all
// boxes. With gridDim.y > 1 it writes its split to `splits`, for sum_splits.cu to add up.
//
// Shared memory: one or two boxes of x and dy. At the end: each warp's sums for one kernel row.

#include "pixels.cuh"

struct Shape {
  Boxes boxes;
  int input_bytes;
};

using Sums = float[KERNEL_HEIGHT][4][4];

// Where a lane finds its four units in x and dy.
struct Lane {
  u32 inputs[4], gradients[4];
  bool exists[4];

  __device__ __forceinline__ explicit Lane(const Boxes& boxes) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Unit unit(boxes, 4 * i + threadIdx.x % 4);
      inputs[i] = kept(u32(unit.offset(boxes.in, threadIdx.x % 32 / 4)));
      gradients[i] = kept(u32(unit.offset(boxes.out, threadIdx.x % 32 / 4)));
      exists[i] = unit.exists;
    }
  }
};

// Past the staged columns it reads what happens to lie there, into sums that belong to no tap.
__device__ __forceinline__ void multiply_box(Sums& sums, const Boxes& boxes, const Lane& lane, const char* input,
                                             const char* gradient) {
  u32 dy[ROWS][4][2];
#pragma unroll
  for (int row = 0; row < IN_ROWS; row++) {
    Pixel g[4] = {}, x[2][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (row < ROWS && lane.exists[i]) g[i] = load<Pixel>(gradient + row * boxes.out.pitch + lane.gradients[i]);
#pragma unroll
      for (int half = 0; half < 2; half++)
        x[half][i] = load<Pixel>(input + row * boxes.in.pitch + lane.inputs[i] + 8 * half * PIXEL_BYTES);
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      if (row < ROWS) dy[row][c][0] = paired(g[0], g[1], c), dy[row][c][1] = paired(g[2], g[3], c);
      const u32 a0 = paired(x[0][0], x[0][1], c), a1 = paired(x[1][0], x[1][1], c);
      const u32 a2 = paired(x[0][2], x[0][3], c), a3 = paired(x[1][2], x[1][3], c);
#pragma unroll
      for (int j = 0; j < ROWS; j++) {
        if (within(row - j, KERNEL_HEIGHT))
          mma_k16<Element>(sums[row - j][c], a0, a1, a2, a3, dy[j][c][0], dy[j][c][1]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    pixels_weight_gradient(const Element* __restrict__ x, const Element* __restrict__ dy, Weight* __restrict__ dw,
                           float* __restrict__ splits, const Shape shape) {
  const Boxes& boxes = shape.boxes;
  int group = blockIdx.x;
  const int q = boxes.kernel_frames.split(group), lane = threadIdx.x % 32, own = threadIdx.x / 32 * 4;
  const int channels = channels_from(boxes, group * boxes.block_channels) - own;
  const auto load_box = [&](int step, int buffer) {
    const Box box(boxes, group, box_in_split(step));
    char* const start = shared_memory() + buffer * boxes.buffer_bytes;
    stage_input(start, x, boxes, box, q);
    stage(start + shape.input_bytes, dy, boxes, boxes.out, box, {});
  };
  const Lane places(boxes);
  Sums sums = {};
  pipeline(boxes_in_split(boxes.count), boxes.lookahead, load_box, [] {}, [&](int, int buffer) {
    const char* const start = shared_memory() + buffer * boxes.buffer_bytes;
    if (channels > 0) multiply_box(sums, boxes, places, start, start + shape.input_bytes);
  });

  __syncthreads();
  float* const scratch = reinterpret_cast<float*>(shared_memory()) + own * 128;
  const int taps = boxes.kernel_frames.value * KERNEL_HEIGHT * KERNEL_WIDTH;
#pragma unroll
  for (int r = 0; r < KERNEL_HEIGHT; r++) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++)
      store(scratch + 64 * i + 2 * lane, Vector<f32, 2>{sums[r][i / 2][i % 2 * 2], sums[r][i / 2][i % 2 * 2 + 1]});
    __syncwarp();
#pragma unroll 1
    for (int index = lane; index < min(channels, 4) * KERNEL_WIDTH; index += 32) {
      const int c = index / KERNEL_WIDTH, s = index % KERNEL_WIDTH;
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 8; j++) sum += scratch[128 * c + 8 * (j + s) + j];
      const i64 at = i64(group * boxes.block_channels + own + c) * taps + (q * KERNEL_HEIGHT + r) * KERNEL_WIDTH + s;
      if (splits) splits[i64(blockIdx.y) * boxes.channels * taps + at] = sum;
      else dw[at] = narrow<Weight>(sum);
    }
  }
}
