// The forward pass of pixels.cuh, and with a mirrored kernel the input gradient. The units are the M side of the MMA,
// and each input row that is loaded feeds all the output rows that it meets. Kernel frames are staged one by one.
//
// Shared memory: the taps, laid out like pixels with a zero after each kernel row; one or two boxes, through which the
// output also leaves.

#include "pixels.cuh"

constexpr int TAP_ROW_BYTES = (KERNEL_WIDTH + 1) * PIXEL_BYTES;

struct Shape {
  Boxes boxes;
  int table_bytes, mirrored;
};

using Sums = float[ROWS][4][4];

__device__ __forceinline__ void fill_table(const Weight* w, const Shape& shape) {
  const Boxes& boxes = shape.boxes;
  const int start = blockIdx.x * boxes.block_channels, rows = boxes.kernel_frames.value * KERNEL_HEIGHT;
  const int channel = threadIdx.x / 8, taps = rows * KERNEL_WIDTH;
  if (channel >= channels_from(boxes, start)) return;
  w += i64(start + channel) * taps;
  char* const cells = shared_memory() + 2 * channel;
  for_reads<8>(threadIdx.x % 8, taps, 8, [&](int index) { return w[index]; }, [&](int index, Weight weight) {
    const u32 tap = shape.mirrored ? taps - 1 - index : index;
    store(cells + (tap + tap / KERNEL_WIDTH) * PIXEL_BYTES, as_element(weight));
  });
  for (int row = threadIdx.x % 8; row < rows; row += 8)
    store(cells + row * TAP_ROW_BYTES + KERNEL_WIDTH * PIXEL_BYTES, Element{});
}

// Where a lane finds its operands. Its output columns are t and t + 4 with t = lane % 4, as its inputs go in fours.
struct Lane {
  u32 units[2], taps[QUADS];

  __device__ __forceinline__ explicit Lane(const Boxes& boxes) {
    const int lane = threadIdx.x % 32, out_column = lane / 8 + lane / 4 % 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; half++)
      units[half] = kept(u32(Unit(boxes, 8 * half + lane / 4).offset(boxes.in, lane % 4)));
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
      const int tap = 4 * quad + lane % 4 - out_column;
      taps[quad] = kept((within(tap, KERNEL_WIDTH) ? tap : KERNEL_WIDTH) * PIXEL_BYTES + threadIdx.x / 32 * 8);
    }
  }
};

__device__ __forceinline__ void multiply_frame(Sums& sums, const Lane& lane, const char* input, int pitch,
                                               const char* table) {
  u32 bands[KERNEL_HEIGHT][4][2];
#pragma unroll
  for (int row = 0; row < IN_ROWS; row++) {
    Pixel w[4] = {}, x[2][4] = {};
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
      if (row < KERNEL_HEIGHT) w[quad] = load<Pixel>(table + lane.taps[quad] + row * TAP_ROW_BYTES);
#pragma unroll
      for (int half = 0; half < 2; half++)
        x[half][quad] = load<Pixel>(input + lane.units[half] + 4 * quad * PIXEL_BYTES);
    }
    input += pitch;
#pragma unroll
    for (int c = 0; c < 4; c++) {
      if (row < KERNEL_HEIGHT) bands[row][c][0] = paired(w[0], w[1], c), bands[row][c][1] = paired(w[2], w[3], c);
      const u32 a0 = paired(x[0][0], x[0][1], c), a1 = paired(x[1][0], x[1][1], c);
      const u32 a2 = paired(x[0][2], x[0][3], c), a3 = paired(x[1][2], x[1][3], c);
#pragma unroll
      for (int j = 0; j < ROWS; j++) {
        if (within(row - j, KERNEL_HEIGHT))
          mma_k16<Element>(sums[j][c], a0, a1, a2, a3, bands[row - j][c][0], bands[row - j][c][1]);
      }
    }
  }
}

__device__ __forceinline__ void store_units(char* buffer, const Sums& sums, const Boxes& boxes) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Unit unit(boxes, 8 * half + lane / 4);
    char* const cells = buffer + unit.offset(boxes.out, lane % 4);
    if (!unit.exists) continue;
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++) {
      store(cells + i / 2 * boxes.out.pitch + i % 2 * 4 * PIXEL_BYTES,
            rounded<Element, 4>([&](int c) { return sums[i / 2][c][2 * half + i % 2]; }));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    pixels_forward(const Element* __restrict__ x, const Weight* __restrict__ w, const Weight* __restrict__ bias,
                   Element* __restrict__ y, const Shape shape) {
  const Boxes& boxes = shape.boxes;
  const int channel = blockIdx.x * boxes.block_channels + threadIdx.x / 32 * 4;
  const bool has_channels = threadIdx.x / 32 * 4 < channels_from(boxes, blockIdx.x * boxes.block_channels);
  char* const buffers = shared_memory() + shape.table_bytes;
  const auto load_box = [&](int step, int buffer) {
    const int q = boxes.kernel_frames.split(step);
    stage_input(buffers + buffer * boxes.buffer_bytes, x, boxes, Box(boxes, blockIdx.x, box_in_split(step)), q);
  };
  Pixel shifts;
#pragma unroll
  for (int c = 0; c < 4; c++)
    shifts.set(c, as_element(bias && channel + c < boxes.channels ? bias[channel + c] : Weight{}));
  const Lane lane(boxes);
  Sums sums;
  const int steps = boxes_in_split(boxes.count) * boxes.kernel_frames.value;
  pipeline(steps, boxes.lookahead, load_box, [&] { fill_table(w, shape); }, [&](int step, int index) {
    const int q = boxes.kernel_frames.split(step);
    char* const buffer = buffers + index * boxes.buffer_bytes;
    if (q == 0) {
#pragma unroll
      for (int i = 0; i < 16 * ROWS; i++) sums[i / 16][i / 4 % 4][i % 4] = widen(shifts.get(i / 4 % 4));
    }
    if (has_channels)
      multiply_frame(sums, lane, buffer, boxes.in.pitch, shared_memory() + q * KERNEL_HEIGHT * TAP_ROW_BYTES);
    if (q + 1 < boxes.kernel_frames.value) return;
    __syncthreads();
    if (has_channels) store_units(buffer, sums, boxes);
    __syncthreads();
    const Box box(boxes, blockIdx.x, box_in_split(step));
    visit_pixels(y, boxes, boxes.out, box, {}, [&](int cell, Element* target, bool inside) {
      const auto values = load<Vector<u32, 4>>(buffer + cell);
      if (inside) store(target, values);
    });
  });
}
