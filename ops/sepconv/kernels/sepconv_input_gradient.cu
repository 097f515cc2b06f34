// The input's gradient as a gather, which needs no atomics. With y = Y - i and x = X - j:
//
//   input[n, c, Y, X] = sum over i, j of  output[n, c, y, x] * horizontal[n, j, y, x] * vertical[n, i, y, x]
//
// A block owns 32 columns of some rows, and a thread ROWS rows of one column in a group of channels. Those rows share
// each product of the first two factors.
// Compile-time settings: those of operands.cuh, ROWS, and SHORT (whether the loops over the taps are unrolled).

#include "operands.cuh"

constexpr int STEPS = V_TAPS + ROWS - 1;
constexpr int UNROLLED_STEPS = SHORT ? STEPS : 1, UNROLLED_TAPS = SHORT ? H_TAPS : 2;

extern "C" __global__ void __launch_bounds__(128)
    sepconv_input_gradient(const Element* __restrict__ output, Element* __restrict__ input,
                           const Element* __restrict__ vertical, const Element* __restrict__ horizontal,
                           const Shape shape) {
  const Tile tile(shape, 32);
  const int n = tile.sample, top = tile.top + threadIdx.x / 32 * ROWS, column = tile.left + threadIdx.x % 32;
  if (column >= shape.width + H_TAPS - 1) return;

  Real totals[ROWS][CHANNELS] = {};
#pragma unroll UNROLLED_STEPS
  for (int step = 0; step < STEPS; step++) {
    const int first_tap = V_TAPS - 1 - step, y = top - first_tap;
    if (!within(y, shape.height)) continue;
    Real sums[ROWS][CHANNELS] = {};
#pragma unroll UNROLLED_TAPS
    for (int j = 0; j < H_TAPS; j++) {
      // Past an edge, the nearest pixel stands in with a tap of zero. It reaches this column anyway, so no NaN strays.
      const int x = max(0, min(column - j, shape.width - 1));
      const auto read = [&](const Element* from, const Strides& strides, int plane) {
        return widen((from + strides.at(n, 0, y, x))[plane * strides.plane]);
      };
      const Real tap = read(horizontal, shape.horizontal, j), across = x == column - j ? tap : 0;
      Real weighted[CHANNELS];
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) weighted[c] = across * read(output, shape.output, tile.channel(shape, c));
#pragma unroll
      for (int p = 0; p < ROWS; p++) {
        if (!within(first_tap + p, V_TAPS)) continue;
        const Real down = read(vertical, shape.vertical, first_tap + p);
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) (SHORT ? totals : sums)[p][c] += down * weighted[c];
      }
    }
    // One long sum would round too often.
    if constexpr (!SHORT) {
#pragma unroll
      for (int i = 0; i < ROWS * CHANNELS; i++) totals[i / CHANNELS][i % CHANNELS] += sums[i / CHANNELS][i % CHANNELS];
    }
  }
#pragma unroll
  for (int p = 0; p < ROWS; p++) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++)
      if (top + p < shape.height + V_TAPS - 1 && tile.has_channel(shape, c))
        input[shape.input.at(n, tile.channel(shape, c), top + p, column)] = narrow<Element>(totals[p][c]);
  }
}
