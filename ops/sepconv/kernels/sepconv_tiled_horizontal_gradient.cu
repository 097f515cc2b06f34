// The horizontal filters' gradient on CUDA cores, for one group of channels:
//
//   horizontal[n, j, y, x] = sum over i, c of  vertical[n, i, y, x] * output[n, c, y, x] * input[n, c, y + i, x + j]
//
// See tiled.cuh for what a block and a thread own. Each step adds to every tap.

#include "tiled.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sepconv_tiled_horizontal_gradient(const Element* __restrict__ output, const Element* __restrict__ input,
                                      const Element* __restrict__ vertical, Element* __restrict__ horizontal,
                                      const Shape shape) {
  const Tile tile(shape, 32);
  const Stack stack(shape, tile);
  stage_input(input, shape, tile);
  float totals[ROWS][HELD] = {}, gradients[ROWS][CHANNELS];
  stack.load_gradients(gradients, output);
  VerticalTaps vertical_taps(vertical, stack);
  await_input();

  walk_down([&](int step, int first, int last) {
    float down[ROWS];
    vertical_taps.take(down, step);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
      stack.read_row(step, c, [&](int k, float value) {
#pragma unroll
        for (int p = 0; p < ROWS; p++)
          if (p >= first && p <= last) totals[p][k] += down[p] * gradients[p][c] * value;
      });
    }
  });

#pragma unroll
  for (int p = 0; p < ROWS; p++) {
    if (!stack.has_pixel(p)) break;
    Element* target = horizontal + stack.at(shape.horizontal, stack.first_tap(), p);
#pragma unroll
    for (int k = 0; k < HELD; k++)
      if (stack.has_tap(k)) target[Stack::tap_offset(k) * shape.horizontal.plane] = narrow<Element>(totals[p][k]);
  }
}
