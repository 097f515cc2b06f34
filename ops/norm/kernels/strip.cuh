// What the normalisation kernels share. A channels-last tensor is a matrix with a row for each pixel of the batch, and
//
//   sum    = keep[sample] * ((input - mean) / sqrt(variance + eps) * weight + bias) + residual
//   output = activation(sum)
//
// with each column's mean and biased variance. A block owns a strip of 64 columns in one split of the rows. A thread
// owns 4 of those columns in every 32nd row. Sums over all rows take two kernels: the first writes each split's, and
// each block of the second adds those up for itself, in a fixed order.
//
// Settings: ELEMENT, and where they apply ACTIVATION (NONE, RELU or GELU) and RESIDUAL (whether it is read).
#pragma once

#include <arithmetic.cuh>

using Element = ELEMENT;
enum Activation { NONE, RELU, GELU };

constexpr int COLUMNS = 4, LANES = 16, SLOTS = 32, THREADS = LANES * SLOTS;
using Piece = Bits<Element, COLUMNS>;
using Floats = Vector<float, COLUMNS>;

struct Shape {
  int rows, channels, split_rows;
  Divisor pixels;  // of a sample
  float eps, momentum;

  __device__ __forceinline__ int rows_of(int split) const { return min(split_rows, rows - split * split_rows); }
};

// Two numbers for each of a thread's columns. In memory, the first of all channels come before the second.
struct Pair {
  Floats first, second;
};

struct Place {
  const Shape& shape;
  int slot, column, first_row;
  bool inside;  // threads beyond the last channel take no rows, but join the barriers

  __device__ __forceinline__ explicit Place(const Shape& shape) : shape(shape) {
    const int wanted = (blockIdx.x * LANES + threadIdx.x % LANES) * COLUMNS;
    slot = threadIdx.x / LANES;
    inside = wanted < shape.channels;
    column = inside ? wanted : 0;
    first_row = blockIdx.y * shape.split_rows;
  }

  __device__ __forceinline__ bool speaks_for_block() const { return inside && slot == 0; }
  __device__ __forceinline__ bool speaks_for_grid() const { return speaks_for_block() && blockIdx.y == 0; }
  __device__ __forceinline__ i64 at(int row) const { return i64(row) * shape.channels + column; }

  // Parameters may be views with any alignment.
  __device__ __forceinline__ Floats columns_of(const float* values) const {
    return {values[column], values[column + 1], values[column + 2], values[column + 3]};
  }

  __device__ __forceinline__ Pair pair(const float* pairs, int index = 0) const {
    return {load<Floats>(pairs + at(2 * index)), load<Floats>(pairs + at(2 * index + 1))};
  }

  __device__ __forceinline__ void set_pair(float* pairs, int index, const Pair& pair) const {
    store(pairs + at(2 * index), pair.first);
    store(pairs + at(2 * index + 1), pair.second);
  }

  __device__ __forceinline__ float keep_of(const Element* keep, int row) const {
    if (!keep) return 1;
    shape.pixels.split(row);
    return widen(keep[row]);
  }

  // Calls `use(row, read(row))` for the thread's rows, with AHEAD reads in flight. A second kernel goes BACKWARDS, to
  // start on what the first left in the L2 cache.
  template <int AHEAD, bool BACKWARDS, class Read, class Use>
  __device__ __forceinline__ void for_rows(Read read, Use use) const {
    const int count = inside ? shape.rows_of(blockIdx.y) : 0;
    auto row = [&](int index) { return first_row + (BACKWARDS ? count - 1 - index : index); };
#pragma unroll 1
    for (int index = slot; index < count; index += AHEAD * SLOTS) {
      decltype(read(0)) held[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) held[i] = read(row(min(index + i * SLOTS, count - 1)));
#pragma unroll
      for (int i = 0; i < AHEAD; i++)
        if (index + i * SLOTS < count) use(row(index + i * SLOTS), held[i]);
    }
  }
};

// Gives each thread the sums over all threads with its columns. Once per kernel, in 33 * 512 bytes of shared memory.
__device__ __forceinline__ Pair sum_over_slots(const Pair& own) {
  constexpr int WIDTH = LANES * COLUMNS;
  float* const table = reinterpret_cast<float*>(shared_memory());
  float* const totals = table + SLOTS * 2 * WIDTH;
  const int column = threadIdx.x % LANES * COLUMNS, slot = threadIdx.x / LANES;
  store(table + slot * 2 * WIDTH + column, own.first);
  store(table + slot * 2 * WIDTH + WIDTH + column, own.second);
  __syncthreads();
  if (threadIdx.x < 2 * WIDTH) {
    float total = 0;
#pragma unroll
    for (int each = 0; each < SLOTS; each++) total += table[each * 2 * WIDTH + threadIdx.x];
    totals[threadIdx.x] = total;
  }
  __syncthreads();
  return {load<Floats>(totals + column), load<Floats>(totals + WIDTH + column)};
}

// From the sums of `count` differences from `pivot` and of their squares, to the mean and the squared deviations' sum.
// Squaring the values themselves would lose the variance under a large mean.
__device__ __forceinline__ Pair centred(const Pair& sums, const Floats& pivot, int count) {
  Pair result;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    const float shift = sums.first.at[c] / count, squares = sums.second.at[c] - shift * sums.first.at[c];
    result.first.at[c] = pivot.at[c] + shift;
    result.second.at[c] = squares < 0 ? 0 : squares;  // `max` would hide a NaN
  }
  return result;
}

__device__ __forceinline__ Piece rounded(const Floats& values) {
  Piece piece;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) piece.set(c, narrow<Element>(values.at[c]));
  return piece;
}
