// The formula of operands.cuh as it stands, for filters of any length.
// A block owns 32 columns of some rows, and a thread one pixel in a group of channels.

#include "operands.cuh"

extern "C" __global__ void __launch_bounds__(256)
    sepconv_direct_forward(Element* __restrict__ output, const Element* __restrict__ input,
                           const Element* __restrict__ vertical, const Element* __restrict__ horizontal,
                           const Shape shape) {
  const Tile tile(shape, 32);
  const int n = tile.sample, y = tile.top + threadIdx.x / 32, x = tile.left + threadIdx.x % 32;
  if (y >= shape.height || x >= shape.width) return;

  Real totals[CHANNELS] = {};
#pragma unroll 1
  for (int i = 0; i < V_TAPS; i++) {
    Real sums[CHANNELS] = {};
#pragma unroll 4
    for (int j = 0; j < H_TAPS; j++) {
      const Real tap = widen(horizontal[shape.horizontal.at(n, j, y, x)]);
#pragma unroll
      for (int c = 0; c < CHANNELS; c++)
        sums[c] += tap * widen(input[shape.input.at(n, tile.channel(shape, c), y + i, x + j)]);
    }
    const Real tap = widen(vertical[shape.vertical.at(n, i, y, x)]);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) totals[c] += tap * sums[c];
  }
#pragma unroll
  for (int c = 0; c < CHANNELS; c++)
    if (tile.has_channel(shape, c))
      output[shape.output.at(n, tile.channel(shape, c), y, x)] = narrow<Element>(totals[c]);
}
