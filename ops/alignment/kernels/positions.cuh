// What the alignment kernels share. A thread owns one position, and maps are dense.
// Compile-time setting: ELEMENT, the type of the network's features. Frames and offsets are f32.
#pragma once

#include <arithmetic.cuh>

using Element = ELEMENT;
constexpr int THREADS = 256;
constexpr int PACK = 16 / sizeof(Element);  // elements that move in one access
using Pack = Bits<Element, PACK>;

// Made by `_launch` in cuda.py.
struct Shape {
  int count;  // of positions
  Divisor width, height;
};

struct Position {
  int index, sample, y, x;

  __device__ __forceinline__ explicit Position(const Shape& shape) {
    index = sample = blockIdx.x * THREADS + threadIdx.x;
    x = shape.width.split(sample);
    y = shape.height.split(sample);
  }
};

// The COUNT samples around `place` on an axis whose edges repeat: 2 for linear weights, 4 for Keys' cubic ones.
template <int COUNT>
struct Taps {
  int at[COUNT];
  f32 weight[COUNT];

  __device__ __forceinline__ Taps(f32 place, int length) {
    place = min(max(place, -2.f), length + 1.f);
    const int below = __float2int_rd(place);
    const f32 fraction = place - below;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int step = i + 1 - COUNT / 2;
      const f32 d = fabsf(fraction - step);
      at[i] = min(max(below + step, 0), length - 1);
      if (COUNT == 2) weight[i] = 1 - d;
      else if (step == 0 || step == 1) weight[i] = (1.25f * d - 2.25f) * d * d + 1;
      else weight[i] = ((-0.75f * d + 3.75f) * d - 6) * d + 3;
    }
  }
};

template <int COUNT>
__device__ __forceinline__ f32 interpolate(const f32* plane, int width, const Taps<COUNT>& rows,
                                           const Taps<COUNT>& columns) {
  f32 total = 0;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    f32 row = 0;
#pragma unroll
    for (int j = 0; j < COUNT; j++) row += columns.weight[j] * plane[rows.at[i] * width + columns.at[j]];
    total += rows.weight[i] * row;
  }
  return total;
}

__device__ __forceinline__ bool is_outside(f32 y, f32 x, int height, int width) {
  return y < -0.5f || y > height - 0.5f || x < -0.5f || x > width - 0.5f;
}
