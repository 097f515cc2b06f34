// The weight gradient of lines.cuh, where SPREAD is 1. For each band, G[i, j] = sum over units of x[i] * dy[j], and a
// tap's gradient is the sum of G where that tap lies in the band. Tiles of G on one diagonal share an accumulator.
//
// The K side of the MMA is an item. A warp owns WARP_BANDS bands over one slice of the items, and keeps their sums in
// registers through all boxes. With gridDim.y > 1 a block writes its split to `splits`, for sum_splits.cu to add up.
//
// Shared memory: a unit of zeros and one or two boxes of x and dy. At the end: each warp's band, each slice's totals.
// Compile-time settings: those of lines.cuh, and WARP_BANDS.

#include "lines.cuh"

constexpr int GROUPS = ceil_div(BANDS, WARP_BANDS), KERNEL_TAPS = FRAME_KERNEL * ROW_KERNEL * COLUMN_KERNEL;
// An accumulator has two input tiles. At an even stride, the first lies on even diagonals only.
constexpr int DIAGONAL_STEP = 2 - COLUMN_STRIDE % 2;
constexpr int LOWEST_DIAGONAL = DIAGONAL_STEP * ceil_div(FIRST_DIAGONAL - 1, DIAGONAL_STEP);
constexpr int DIAGONALS = (LAST_DIAGONAL - LOWEST_DIAGONAL) / DIAGONAL_STEP + 1;
constexpr int ZERO_BYTES = 16 * TILES + 16;

struct Shape {
  Boxes boxes;
  int input_bytes;
};

using Band = float[DIAGONALS][4];

__device__ __forceinline__ Position output_origin(const Position& box) {
  return {box.image, box.frame, box.row, box.chunk * 8 * TILES};
}

// Past the last input tile it reads what happens to lie there, into sums that belong to no tap.
__device__ __forceinline__ void multiply_band(Band& band, const char* line, const u32 (&dy)[2 * TILES]) {
#pragma unroll
  for (int pair = 0; pair < IN_PAIRS; pair++) {
    u32 x[4];
    load_matrices<4, true>(x, line + 32 * pair);
#pragma unroll
    for (int out = 0; out < TILES; out++) {
      const int diagonal = 2 * pair - COLUMN_STRIDE * out;
      if (diagonal < LOWEST_DIAGONAL || diagonal > LAST_DIAGONAL) continue;
      float* const sums = band[(diagonal - LOWEST_DIAGONAL) / DIAGONAL_STEP];
      mma_k16<Element>(sums, x[0], x[1], x[2], x[3], dy[2 * out], dy[2 * out + 1]);
    }
  }
}

// Through `scratch`, where a lane adds up one tap.
__device__ __forceinline__ void store_taps(float* totals, int taps, const Band& band, float* scratch) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * DIAGONALS; i++)
    store(scratch + 64 * i + 2 * lane, Vector<f32, 2>{band[i / 2][i % 2 * 2], band[i / 2][i % 2 * 2 + 1]});
  __syncwarp();
#pragma unroll 1
  for (int tap = lane; tap < taps; tap += 32) {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const u32 column = tap * COLUMN_DILATION + n * COLUMN_STRIDE - CORNER - 8 * LOWEST_DIAGONAL;
#pragma unroll
      for (int back = 0; back < 2 / DIAGONAL_STEP; back++) {
        const int diagonal = column / (8 * DIAGONAL_STEP) - back;
        if (within(diagonal, DIAGONALS))
          sum += scratch[128 * diagonal + 8 * (column - 8 * DIAGONAL_STEP * diagonal) + n];
      }
    }
    totals[tap] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(256, 2)
    lines_weight_gradient(const Element* __restrict__ x, const Element* __restrict__ dy, Weight* __restrict__ dw,
                          float* __restrict__ splits, const Shape shape) {
  const Boxes& boxes = shape.boxes;
  const int lane = threadIdx.x % 32, warp = shuffle(threadIdx.x / 32, 0), warps = blockDim.x / 32;
  const int first_band = warp % GROUPS * WARP_BANDS, slice = warp / GROUPS, slices = warps / GROUPS;
  const auto load_box = [&](int step, int buffer) {
    const Position box = box_at(boxes, box_in_split(step));
    char* const start = shared_memory() + ZERO_BYTES + buffer * boxes.buffer_bytes;
    stage<true>(start, x, boxes, boxes.in, input_origin(box));
    stage<false>(start + shape.input_bytes, dy, boxes, boxes.out, output_origin(box));
  };
  const auto clear_zeros = [&] {
    if (16 * threadIdx.x < ZERO_BYTES) store(shared_memory() + 16 * threadIdx.x, Vector<u32, 4>{});
  };
  Band bands[WARP_BANDS] = {};
  pipeline(boxes_in_split(boxes.count), boxes.lookahead, load_box, clear_zeros, [&](int step, int buffer) {
    const int start = ZERO_BYTES + buffer * boxes.buffer_bytes;
    const Position box = box_at(boxes, box_in_split(step));
    align<true>(shared_memory() + start, boxes, boxes.in, input_origin(box));
    align<false>(shared_memory() + start + shape.input_bytes, boxes, boxes.out, output_origin(box));
#pragma unroll 1
    for (int first = 16 * slice; first < boxes.units; first += 16 * slices) {
      const Position unit = unit_at(boxes, first + lane % 16);
      const int of_dy = start + shape.input_bytes +
                        (unit.image * boxes.frames.value + unit.frame) * boxes.out.frame_bytes +
                        unit.row * boxes.out.pitch + unit.chunk * 16 * TILES;
      const char* const gradient = shared_memory() + (first + lane % 16 < boxes.units ? of_dy : 0);
      u32 gradients[2 * TILES];
#pragma unroll
      for (int out = 0; out + 1 < TILES; out += 2)
        load_matrices<4, true>(gradients + 2 * out, gradient + 16 * out + (lane & 16));
      if constexpr (TILES % 2) load_matrices<2, true>(gradients + 2 * TILES - 2, gradient + 16 * (TILES - 1));
      const int of_x = shuffle(input_offset(boxes.in, unit), lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 16;
#pragma unroll
      for (int i = 0; i < WARP_BANDS; i++) {
        const u32 band = first_band + i, row = band / SEGMENTS;
        if (BANDS % WARP_BANDS && band >= BANDS) break;
        const int offset = row / ROW_KERNEL * FRAME_DILATION * boxes.in.frame_bytes +
                           row_offset<ROW_STRIDE>(boxes.in, row % ROW_KERNEL * ROW_DILATION) +
                           band % SEGMENTS * SEGMENT_BYTES;
        multiply_band(bands[i], shared_memory() + start + of_x + offset, gradients);
      }
    }
  });

  __syncthreads();
  float *const scratch = reinterpret_cast<float*>(shared_memory()), *const totals = scratch + warps * 128 * DIAGONALS;
#pragma unroll
  for (int i = 0; i < WARP_BANDS; i++) {
    const int band = first_band + i, column = band % SEGMENTS * TAPS;
    if (band >= BANDS) break;
    store_taps(totals + slice * KERNEL_TAPS + band / SEGMENTS * COLUMN_KERNEL + column,
               min(TAPS, COLUMN_KERNEL - column), bands[i], scratch + warp * 128 * DIAGONALS);
  }
  __syncthreads();
  for (int tap = threadIdx.x; tap < KERNEL_TAPS; tap += blockDim.x) {
    float sum = 0;
    for (int each = 0; each < slices; each++) sum += totals[each * KERNEL_TAPS + tap];
    const i64 at = i64(blockIdx.x) * KERNEL_TAPS + tap;
    if (splits) splits[i64(blockIdx.y) * boxes.channels * KERNEL_TAPS + at] = sum;
    else dw[at] = narrow<Weight>(sum);
  }
}
