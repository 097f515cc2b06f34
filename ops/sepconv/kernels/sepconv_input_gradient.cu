// The input's gradient as a gather, which needs no atomics. With y = Y - i and x = X - j:
//
//   input[n, c, Y, X] = sum over i, j of  output[n, c, y, x] * horizontal[n, j, y, x] * vertical[n, i, y, x]
//
// A warp owns ROWS rows of 33 - TAPS columns X, in a group of channels, and a block stacks some warps. For TAPS
// horizontal taps at a time, each lane takes one column x and sums over i, which needs only that column's data. Then
// the lanes pass these sums along by j. The first TAPS - 1 lanes only give.
// Compile-time settings: those of operands.cuh, ROWS, TAPS, and SHORT (whether the loop over the rows y is unrolled).

#include "operands.cuh"

constexpr int STEPS = V_TAPS + ROWS - 1, UNROLLED = SHORT ? STEPS : 2;

// One pixel of consecutive planes, with zeros for those that `exists` denies.
template <int COUNT, class Exists>
__device__ __forceinline__ void read(Real (&values)[COUNT], const Element* source, i64 plane, Exists exists) {
#pragma unroll
  for (int i = 0; i < COUNT; i++, source += plane) values[i] = widen(exists(i) ? *source : Element{});
}

extern "C" __global__ void __launch_bounds__(128)
    sepconv_input_gradient(const Element* __restrict__ output, Element* __restrict__ input,
                           const Element* __restrict__ vertical, const Element* __restrict__ horizontal,
                           const Shape shape) {
  const Tile tile(shape, 33 - TAPS);
  const int n = tile.sample, lane = threadIdx.x % 32;
  const int top = tile.top + threadIdx.x / 32 * ROWS, column = tile.left + lane - (TAPS - 1);
  if (top >= shape.height + V_TAPS - 1) return;

  Real totals[ROWS][CHANNELS] = {};
#pragma unroll 1
  for (int first = 0; first < H_TAPS; first += TAPS) {
    const int x = column - first;
    const Element* gradients = output + shape.output.at(n, tile.group * CHANNELS, top - V_TAPS + 1, x);
    const Element* across = horizontal + shape.horizontal.at(n, first, top - V_TAPS + 1, x);
    const Element* down = vertical + shape.vertical.at(n, V_TAPS - 1, top - V_TAPS + 1, x);
    Real sums[TAPS][ROWS][CHANNELS] = {};
#pragma unroll UNROLLED
    for (int step = 0; step < STEPS; step++) {
      const bool inside = within(top - V_TAPS + 1 + step, shape.height) && within(x, shape.width);
      Real gradient[CHANNELS], tap[TAPS], weight[ROWS];
      read(gradient, gradients, shape.output.plane, [&](int c) { return inside && tile.has_channel(shape, c); });
      read(tap, across, shape.horizontal.plane,
           [&](int t) { return inside && (H_TAPS % TAPS == 0 || first + t < H_TAPS); });
      read(weight, down, shape.vertical.plane, [&](int p) { return inside && within(step - p, V_TAPS); });
      gradients += shape.output.row, across += shape.horizontal.row, down += shape.vertical.row - shape.vertical.plane;
#pragma unroll
      for (int p = 0; p < ROWS; p++) {
        if (!within(step - p, V_TAPS)) continue;
#pragma unroll
        for (int i = 0; i < TAPS * CHANNELS; i++)
          sums[i / CHANNELS][p][i % CHANNELS] += weight[p] * gradient[i % CHANNELS] * tap[i / CHANNELS];
      }
    }
#pragma unroll
    for (int t = 0; t < TAPS; t++) {
      if (first + t >= H_TAPS) break;
#pragma unroll
      for (int i = 0; i < ROWS * CHANNELS; i++) {
        const Real sum = sums[t][i / CHANNELS][i % CHANNELS];
        totals[i / CHANNELS][i % CHANNELS] += t ? shuffle(sum, lane - t) : sum;
      }
    }
  }

  if (lane < TAPS - 1 || column >= shape.width + H_TAPS - 1) return;
#pragma unroll
  for (int p = 0; p < ROWS; p++) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++)
      if (top + p < shape.height + V_TAPS - 1 && tile.has_channel(shape, c))
        input[shape.input.at(n, tile.group * CHANNELS + c, top + p, column)] = narrow<Element>(totals[p][c]);
  }
}
