// The output on tensor cores: the windows times the banded matrix, weighted by the vertical taps and summed over rows.
// See banded.cuh for what a block and a warp own.

#include "banded.cuh"

// Leaves in totals[0] of lane (g, t) the sum of totals[g] over all g. Each round hands over half of what is left.
template <int HALF = 4>
__device__ __forceinline__ void sum_over_rows(float (&totals)[8][2]) {
  const bool upper = threadIdx.x & 4 * HALF;
#pragma unroll
  for (int i = 0; i < 2 * HALF; i++) {
    const float low = totals[i / 2][i % 2], high = totals[i / 2 + HALF][i % 2];
    totals[i / 2][i % 2] = (upper ? high : low) + shuffle_xor(upper ? low : high, 4 * HALF);
  }
  if constexpr (HALF > 1) sum_over_rows<HALF / 2>(totals);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sepconv_banded_forward(Element* __restrict__ output, const Element* __restrict__ input,
                           const Element* __restrict__ vertical, const Element* __restrict__ horizontal,
                           const Shape shape) {
  const Strip strip(shape);
  const auto vertical_sheet = [](u32 step) { return sheets() + step % STAGES * (V_TAPS + H_TAPS) * SHEET_PITCH; };
  const auto horizontal_sheet = [&](int step) { return vertical_sheet(step) + V_TAPS * SHEET_PITCH; };

  const auto fetch = [&](int step) {
    strip.fetch_filter<H_TAPS>(horizontal_sheet(step), horizontal, shape.horizontal, step);
    strip.fetch_filter<V_TAPS>(vertical_sheet(step), vertical, shape.vertical, step);
    strip.fetch_input(input, step);
  };

  strip.walk_down(fetch, [&](int step) {
    const Windows<false> windows(step);
    u32 bands[TILES_ACROSS][4];
    load_bands(bands, horizontal_sheet(step));
    float totals[8][2] = {};  // [4 * row + channel][pixel]
#pragma unroll
    for (int down = 0; down < TILES_DOWN; down++) {
      u32 taps[4];
      load_vertical<false>(taps, vertical_sheet(step), down);
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) {
        float sums[2][4];
        windows.multiply(sums, c, down, bands);
#pragma unroll
        for (int i = 0; i < 8; i++)
          if (16 * down + i % 4 / 2 * 8 <= V_TAPS)
            totals[i / 4 * 4 + c][i % 2] += widen_half(taps[i / 2], i % 2) * sums[i / 4][i % 4];
      }
    }
    sum_over_rows(totals);
    strip.for_each_output(step, [&](int pixel, i64 place) { output[place] = narrow<Element>(totals[0][pixel]); });
  });
}
