// What LayerNorm's kernels share. A row's lanes hold it in registers, each up to ITEMS pieces of COLUMNS channels.
//
// Settings: ELEMENT (of the input), OUTPUT, PARAMETER, COLUMNS, ITEMS, THREADS.
#pragma once

#include <arithmetic.cuh>

using Input = ELEMENT;
using Output = OUTPUT;
using Parameter = PARAMETER;
using Floats = float[ITEMS][COLUMNS];

#define FOR_ITEMS(i) _Pragma("unroll") for (int i = 0; i < ITEMS; i++)
#define FOR_COLUMNS(c) _Pragma("unroll") for (int c = 0; c < COLUMNS; c++)

struct Shape {
  int rows, channels;
  Divisor lanes;  // a power of two
  float eps;
};

struct Lane {
  const Shape& shape;
  int slot, index;  // the row within the block, and the lane within the row

  __device__ __forceinline__ explicit Lane(const Shape& shape) : shape(shape), slot(threadIdx.x) {
    index = shape.lanes.split(slot);
  }

  __device__ __forceinline__ int slots() const { return THREADS >> shape.lanes.shift; }
  __device__ __forceinline__ int column(int item) const { return (item * shape.lanes.value + index) * COLUMNS; }
  __device__ __forceinline__ bool has(int item) const { return column(item) < shape.channels; }

  // Gives all lanes of a row its sums. Every thread of the block must call it.
  template <int COUNT>
  __device__ __forceinline__ void sum(float (&values)[COUNT]) const {
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      if (mask >= shape.lanes.value) return;
#pragma unroll
      for (int i = 0; i < COUNT; i++) values[i] += shuffle_xor(values[i], mask);
    }
    const int warps = shape.lanes.value / 32;
    if (warps == 1) return;
    float* const of_warps = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32 * COUNT + i] = values[i];
      values[i] = 0;
    }
    __syncthreads();
    for (int warp = slot * warps; warp < (slot + 1) * warps; warp++) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) values[i] += of_warps[warp * COUNT + i];
    }
  }
};

// A lane's pieces of one row, with zeros beyond its end.
template <class T>
struct Row {
  // At most 16 bytes move in one access.
  static constexpr int LENGTH = sizeof(T) * COLUMNS > 16 ? COLUMNS / 2 : COLUMNS;
  Bits<T, LENGTH> pieces[ITEMS][COLUMNS / LENGTH] = {};

  __device__ __forceinline__ void read(const Lane& lane, const T* tensor, int row = 0) {
    tensor += i64(row) * lane.shape.channels;
    FOR_ITEMS(i) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += LENGTH)
        if (lane.has(i)) pieces[i][c / LENGTH] = load<Bits<T, LENGTH>>(tensor + lane.column(i) + c);
    }
  }

  __device__ __forceinline__ float operator()(int i, int c) const {
    return widen(pieces[i][c / LENGTH].get(c % LENGTH));
  }

  template <class Value>
  static __device__ __forceinline__ void write(const Lane& lane, T* tensor, int row, Value value) {
    tensor += i64(row) * lane.shape.channels;
    FOR_ITEMS(i) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += LENGTH) {
        if (lane.has(i))
          store(tensor + lane.column(i) + c, rounded<T, LENGTH>([&](int k) { return value(i, c + k); }));
      }
    }
  }
};
