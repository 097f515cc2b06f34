// The gradient of either filter on tensor cores, for one group of channels. Both are a product for each channel,
// weighted by the output's gradient and summed over the channels:
//
//   vertical:    the windows times the banded matrix. Row i of the product is tap i.
//   horizontal:  the transposed windows times the vertical filters. Row j + x of the product is tap j of pixel x.
//
// See banded.cuh for what a block and a warp own. A step's result goes into a sheet, and leaves during the next step.
// Compile-time settings: those of banded.cuh, and VERTICAL (which filter).

#include "banded.cuh"

constexpr int OWN_TAPS = VERTICAL ? V_TAPS : H_TAPS, OTHER_TAPS = VERTICAL ? H_TAPS : V_TAPS;
constexpr int OUTER = VERTICAL ? TILES_DOWN : TILES_ACROSS, INNER = VERTICAL ? TILES_ACROSS : TILES_DOWN;

// Puts tile `outer` of both rows' products into a sheet.
__device__ __forceinline__ void store_taps(Element* sheet, const float (&totals)[2][4], int outer) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int row = i / 2, tap = 16 * outer + i % 2 * 8 + g - (VERTICAL ? row : 2 * t);
    const u32 pair = pack<Element>(totals[row][i % 2 * 2], totals[row][i % 2 * 2 + 1]);
    Element* target = sheet + tap * SHEET_PITCH + row * STRIP + threadIdx.x / 32 * 8 + 2 * t;
    if constexpr (VERTICAL) {
      if (within(tap, OWN_TAPS)) store(target, pair);
    } else {
      if (within(tap, OWN_TAPS)) target[0] = Element{u16(pair)};
      if (within(tap - 1, OWN_TAPS)) target[1 - SHEET_PITCH] = Element{u16(pair >> 16)};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sepconv_banded_filter_gradient(const Element* __restrict__ output, const Element* __restrict__ input,
                                   Element* __restrict__ vertical, Element* __restrict__ horizontal,
                                   const Shape shape) {
  const Strip strip(shape);
  const auto own_sheet = [](int step) { return sheets() + step % 2 * OWN_TAPS * SHEET_PITCH; };
  const auto other_sheet = [](u32 step) {
    return sheets() + (2 * OWN_TAPS + step % STAGES * OTHER_TAPS) * SHEET_PITCH;
  };

  const auto fetch = [&](int step) {
    strip.fetch_filter<OTHER_TAPS>(other_sheet(step), VERTICAL ? horizontal : vertical,
                                   VERTICAL ? shape.horizontal : shape.vertical, step);
    strip.fetch_input(input, step);
  };
  const auto write = [&](int step) {
    strip.write_filter<OWN_TAPS>(own_sheet(step), VERTICAL ? vertical : horizontal,
                                 VERTICAL ? shape.vertical : shape.horizontal, step);
  };
  u32 next_gradients[2] = {};  // loaded a step ahead
  const auto load_gradients = [&](int step) {
    strip.for_each_output(step, [&](int pixel, i64 place) { next_gradients[pixel] = output[place].bits; });
  };

  load_gradients(0);
  strip.walk_down(fetch, [&](int step) {
    const u32 pair = __byte_perm(next_gradients[0], next_gradients[1], 0x5410);
    load_gradients(step + 1);
    if (step > 0) write(step - 1);
    u32 gradients[2][CHANNELS];
#pragma unroll
    for (int i = 0; i < 2 * CHANNELS; i++)
      gradients[i % 2][i / 2] = shuffle(pair, i % 2 * 16 + i / 2 * 4 + threadIdx.x % 4);

    const Windows<!VERTICAL> windows(step);
    u32 filters[INNER][4];
#if VERTICAL
    load_bands(filters, other_sheet(step));
#else
#pragma unroll
    for (int down = 0; down < INNER; down++) load_vertical<true>(filters[down], other_sheet(step), down);
#endif
#pragma unroll
    for (int outer = 0; outer < OUTER; outer++) {
      float totals[2][4] = {};
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) {
        float sums[2][4];
        windows.multiply(sums, c, outer, filters);
#pragma unroll
        for (int i = 0; i < 8; i++) totals[i / 4][i % 4] += widen_half(gradients[i / 4][c], i % 2) * sums[i / 4][i % 4];
      }
      store_taps(own_sheet(step), totals, outer);
    }
  });
  __syncthreads();
  write(strip.steps - 1);
}
