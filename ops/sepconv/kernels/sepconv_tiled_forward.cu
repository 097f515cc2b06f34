// The output on CUDA cores: each row of a window under the horizontal filter, times that row's vertical tap.
// See tiled.cuh for what a block and a thread own.

#include "tiled.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sepconv_tiled_forward(Element* __restrict__ output, const Element* __restrict__ input,
                          const Element* __restrict__ vertical, const Element* __restrict__ horizontal,
                          const Shape shape) {
  const Tile tile(shape, 32);
  const Stack stack(shape, tile);
  stage_input(input, shape, tile);
  float across[ROWS][HELD], totals[ROWS][CHANNELS] = {};
  stack.load_horizontal(across, horizontal);
  VerticalTaps vertical_taps(vertical, stack);
  await_input();

  walk_down([&](int step, int first, int last) {
    float down[ROWS];
    vertical_taps.take(down, step);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
      float sums[ROWS] = {};
      stack.filter_row(sums, across, step, c);
#pragma unroll
      for (int p = 0; p < ROWS; p++)
        if (p >= first && p <= last) totals[p][c] += down[p] * sums[p];
    }
  });

#pragma unroll
  for (int p = 0; p < ROWS; p++) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
      const float total = sum_over_parts(totals[p][c]);
      if (stack.part == p % SPLIT && stack.has_pixel(p) && tile.has_channel(shape, c))
        output[stack.at(shape.output, tile.channel(shape, c), p)] = narrow<Element>(total);
    }
  }
}
