// The vertical filters' gradient on CUDA cores, for one group of channels:
//
//   vertical[n, i, y, x] = sum over c, j of  output[n, c, y, x] * horizontal[n, j, y, x] * input[n, c, y + i, x + j]
//
// See tiled.cuh for what a block and a thread own. Each step completes one tap of each pixel.

#include "tiled.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sepconv_tiled_vertical_gradient(const Element* __restrict__ output, const Element* __restrict__ input,
                                    Element* __restrict__ vertical, const Element* __restrict__ horizontal,
                                    const Shape shape) {
  const Tile tile(shape, 32);
  const Stack stack(shape, tile);
  stage_input(input, shape, tile);
  float across[ROWS][HELD], gradients[ROWS][CHANNELS];
  stack.load_horizontal(across, horizontal);
  stack.load_gradients(gradients, output);
  Element* targets[ROWS];
#pragma unroll
  for (int p = 0; p < ROWS; p++) targets[p] = vertical + stack.at(shape.vertical, 0, p);
  await_input();

  walk_down([&](int step, int first, int last) {
    float totals[ROWS] = {};
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
      float sums[ROWS] = {};
      stack.filter_row(sums, across, step, c);
#pragma unroll
      for (int p = 0; p < ROWS; p++) totals[p] += gradients[p][c] * sums[p];
    }
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
      if (p < first || p > last) continue;
      const float total = sum_over_parts(totals[p]);
      if (stack.part == 0 && stack.has_pixel(p)) *targets[p] = narrow<Element>(total);
      targets[p] += shape.vertical.plane;
    }
  });
}
