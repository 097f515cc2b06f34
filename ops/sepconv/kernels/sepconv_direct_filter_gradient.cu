// The gradient of either filter, for any channels and lengths. For the vertical one:
//
//   vertical[n, i, y, x] = sum over c, j of  output[n, c, y, x] * horizontal[n, j, y, x] * input[n, c, y + i, x + j]
//
// A block owns 32 columns of some rows, and a thread one pixel in a group of taps.
// Compile-time settings: those of operands.cuh, VERTICAL (which filter), and TAPS (how many make a group).

#include "operands.cuh"

extern "C" __global__ void __launch_bounds__(256)
    sepconv_direct_filter_gradient(const Element* __restrict__ output, const Element* __restrict__ input,
                                   Element* __restrict__ vertical, Element* __restrict__ horizontal,
                                   const Shape shape) {
  const Tile tile(shape, 32);
  const int n = tile.sample, y = tile.top + threadIdx.x / 32, x = tile.left + threadIdx.x % 32;
  if (y >= shape.height || x >= shape.width) return;

  constexpr int OWN_TAPS = VERTICAL ? V_TAPS : H_TAPS, OTHER_TAPS = VERTICAL ? H_TAPS : V_TAPS;
  const Strides own = VERTICAL ? shape.vertical : shape.horizontal,
                other = VERTICAL ? shape.horizontal : shape.vertical;
  const i64 own_step = VERTICAL ? shape.input.row : shape.input.column;
  const i64 other_step = VERTICAL ? shape.input.column : shape.input.row;
  const int first = tile.group * TAPS;

  Real totals[TAPS] = {};
#pragma unroll 1
  for (int c = 0; c < shape.channels; c++) {
    const Element* window = input + shape.input.at(n, c, y, x) + first * own_step;
    Real sums[TAPS] = {};
#pragma unroll 2
    for (int k = 0; k < OTHER_TAPS; k++) {
      const Real tap = widen((VERTICAL ? horizontal : vertical)[other.at(n, k, y, x)]);
#pragma unroll
      for (int t = 0; t < TAPS; t++)
        if (first + t < OWN_TAPS) sums[t] += tap * widen(window[k * other_step + t * own_step]);
    }
    const Real gradient = widen(output[shape.output.at(n, c, y, x)]);
#pragma unroll
    for (int t = 0; t < TAPS; t++) totals[t] += gradient * sums[t];
  }
#pragma unroll
  for (int t = 0; t < TAPS; t++)
    if (first + t < OWN_TAPS)
      (VERTICAL ? vertical : horizontal)[own.at(n, first + t, y, x)] = narrow<Element>(totals[t]);
}
