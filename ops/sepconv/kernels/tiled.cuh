// What the tiled kernels share. They run on CUDA cores, with the horizontal filters, or their gradients, in registers.
//
// A block owns 32 columns of some rows, and stages the part of the input that they reach in shared memory. A thread
// owns a stack of ROWS pixels in one column. It walks down their windows a row at a time, so that each value it reads
// serves the whole stack. SPLIT neighbouring lanes share a stack and take turns at the horizontal taps, VECTOR at a
// time. Compile-time settings: those of operands.cuh, ROWS, SPLIT, VECTOR, WARPS, BLOCKS (that should fit a
// multiprocessor), and AHEAD (how many rows early the vertical taps are loaded).
#pragma once

#include "operands.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int STEPS = V_TAPS + ROWS - 1;
// Vectors are aligned in the input, so a window may start inside one.
constexpr int HELD = (H_TAPS + VECTOR - 2 + SPLIT * VECTOR) / (SPLIT * VECTOR) * VECTOR;
constexpr int PITCH = 32 - VECTOR + SPLIT * HELD;
constexpr int STAGED_ROWS = WARPS / SPLIT * ROWS + V_TAPS - 1;

// Starts filling shared memory, as floats in the order [row][channel][column].
__device__ __forceinline__ void stage_input(const Element* input, const Shape& shape, const Tile& tile) {
  const int lane = threadIdx.x % 32;
#pragma unroll 2
  for (int row = threadIdx.x / 32; row < STAGED_ROWS; row += WARPS) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
      const Element* line =
          input + shape.input.at(tile.sample, tile.channel(shape, c), tile.top + row, tile.left + lane);
      float* target = reinterpret_cast<float*>(shared_memory()) + (row * CHANNELS + c) * PITCH + lane;
#pragma unroll
      for (int column = 0; column < PITCH; column += 32) {
        if (column + lane >= PITCH) break;
        const bool inside =
            tile.top + row < shape.height + V_TAPS - 1 && tile.left + lane + column < shape.width + H_TAPS - 1;
        const Element* source = line + column * shape.input.column;
        if constexpr (sizeof(Element) == 4) start_copy<4>(target + column, source, inside);
        else target[column] = widen(inside ? *source : Element{});
      }
    }
  }
  commit_copies();
}

__device__ __forceinline__ void await_input() {
  await_copies();
  __syncthreads();
}

struct Stack {
  const Shape& shape;
  int sample, top, x, part;
  const float* window;

  __device__ __forceinline__ Stack(const Shape& shape, const Tile& tile) : shape(shape), sample(tile.sample) {
    const int row = threadIdx.x / (32 * SPLIT) * ROWS, column = threadIdx.x / SPLIT % 32;
    top = tile.top + row, x = tile.left + column, part = threadIdx.x % SPLIT;
    window = reinterpret_cast<float*>(shared_memory()) + row * CHANNELS * PITCH + (column / VECTOR + part) * VECTOR;
  }

  __device__ __forceinline__ bool has_pixel(int p) const { return top + p < shape.height && x < shape.width; }

  // Where pixel p lies in a plane. Pixels past the edge repeat the last one, so that loads need no test.
  __device__ __forceinline__ i64 at(const Strides& strides, int plane, int p) const {
    return strides.at(sample, plane, min(top + p, shape.height - 1), min(x, shape.width - 1));
  }

  // The horizontal tap of this thread's k-th value is first_tap() + tap_offset(k), and may lie outside the filter.
  __device__ __forceinline__ int first_tap() const { return part * VECTOR - x % VECTOR; }
  static __device__ __forceinline__ int tap_offset(int k) { return k / VECTOR * SPLIT * VECTOR + k % VECTOR; }

  __device__ __forceinline__ bool has_tap(int k) const {
    const bool always = tap_offset(k) >= VECTOR - 1 && tap_offset(k) + (SPLIT - 1) * VECTOR < H_TAPS;
    return always || within(first_tap() + tap_offset(k), H_TAPS);
  }

  __device__ __forceinline__ void load_horizontal(float (&taps)[ROWS][HELD], const Element* horizontal) const {
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
      const Element* first = horizontal + at(shape.horizontal, first_tap(), p);
#pragma unroll
      for (int k = 0; k < HELD; k++)
        taps[p][k] = widen(has_tap(k) ? first[tap_offset(k) * shape.horizontal.plane] : Element{});
    }
  }

  __device__ __forceinline__ void load_gradients(float (&gradients)[ROWS][CHANNELS], const Element* output) const {
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) gradients[p][c] = widen(output[at(shape.output, c, p)]);
    }
  }

  // Calls `use(k, value)` with this thread's values in one row of one channel.
  template <class Use>
  __device__ __forceinline__ void read_row(int step, int c, Use use) const {
#pragma unroll
    for (int k = 0; k < HELD; k += VECTOR) {
      const auto values = load<Vector<float, VECTOR>>(window + (step * CHANNELS + c) * PITCH + tap_offset(k));
#pragma unroll
      for (int i = 0; i < VECTOR; i++) use(k + i, values.at[i]);
    }
  }

  // This thread's part of each pixel's horizontal filter, applied to one row of one channel.
  __device__ __forceinline__ void filter_row(float (&sums)[ROWS], const float (&taps)[ROWS][HELD], int step,
                                             int c) const {
    read_row(step, c, [&](int k, float value) {
#pragma unroll
      for (int p = 0; p < ROWS; p++) sums[p] = k ? fmaf(taps[p][k], value, sums[p]) : taps[p][k] * value;
    });
  }
};

__device__ __forceinline__ float sum_over_parts(float value) {
#pragma unroll
  for (int mask = 1; mask < SPLIT; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

// Calls `body(step, first, last)` for each row of a stack's windows. Pixel p meets it with its tap step - p, if p lies
// from `first` to `last`. Those two are known at compile time.
template <class Body>
__device__ __forceinline__ void walk_down(Body body) {
  constexpr int UNROLLED = AHEAD;
#pragma unroll
  for (int step = 0; step < ROWS - 1; step++) body(step, step - V_TAPS + 1, step);
#pragma unroll UNROLLED
  for (int step = ROWS - 1; step < V_TAPS; step++) body(step, 0, ROWS - 1);
#pragma unroll
  for (int step = V_TAPS > ROWS - 1 ? V_TAPS : ROWS - 1; step < STEPS; step++) body(step, step - V_TAPS + 1, ROWS - 1);
}

// The vertical taps of a stack, step by step, straight from global memory.
struct VerticalTaps {
  const Element* next[ROWS];
  i64 plane;
  Element queue[AHEAD][ROWS];

  __device__ __forceinline__ VerticalTaps(const Element* vertical, const Stack& stack)
      : plane(stack.shape.vertical.plane) {
#pragma unroll
    for (int p = 0; p < ROWS; p++) next[p] = vertical + stack.at(stack.shape.vertical, -p, p);
#pragma unroll
    for (int step = 0; step < AHEAD; step++) fetch(queue[step], step);
  }

  __device__ __forceinline__ void fetch(Element (&taps)[ROWS], int step) {
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
      taps[p] = within(step - p, V_TAPS) ? *next[p] : Element{};
      next[p] += plane;
    }
  }

  __device__ __forceinline__ void take(float (&taps)[ROWS], int step) {
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
      taps[p] = widen(queue[0][p]);
#pragma unroll
      for (int i = 1; i < AHEAD; i++) queue[i - 1][p] = queue[i][p];
    }
    fetch(queue[AHEAD - 1], step + AHEAD);
  }
};
