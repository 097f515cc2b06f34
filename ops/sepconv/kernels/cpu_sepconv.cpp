// Separable convolution with per-pixel filters on a CPU. With V and H the filters and G the output's gradient, all at
// the pixel (y, x) of one sample:
//
//   row_sum[c, i]    = sum over j of H[j] * input[c, y + i, x + j]
//   column_sum[c, j] = sum over i of V[i] * input[c, y + i, x + j]
//   output[c]        = sum over i of V[i] * row_sum[c, i]
//   grad_V[i]        = sum over c of G[c] * row_sum[c, i]
//   grad_H[j]        = sum over c of G[c] * column_sum[c, j]
//   grad_input[c, y + i, x + j] += G[c] * V[i] * H[j]
//
// A vector lane holds one pixel of a row, and the arithmetic takes a block of ROWS x LANES pixels at a time. Taps
// outside a pixel's window are skipped, not multiplied by zero, so a NaN spreads no further than the formula says. One
// task owns each result and sums it in a fixed order, whatever the number of threads.
//
// Each entry point returns 0 if memory ran out.

#include "cpu_strip.h"

namespace {

constexpr int GROUP = 3;  // sums per row of a block: ROWS x GROUP of them and their operands fill 16 registers
constexpr i64 TILE_HEIGHT = 4 * ROWS;  // output rows that share a staged patch
constexpr i64 BAND_HEIGHT = 64;        // rows of the input's gradient in a task

// The windows of a block in one channel. Row `r` of the block meets input row `row` with the vertical tap `row - r`.
struct Windows {
  Real* corner;
  i64 pitch, vertical_taps, horizontal_taps;

  i64 rows() const { return vertical_taps + ROWS - 1; }
  bool meets(i64 row, int r) const { return uint64_t(row - r) < uint64_t(vertical_taps); }
  bool meets_all(i64 row) const { return row >= ROWS - 1 && row < vertical_taps; }
  Real* at(i64 row, i64 column) const { return corner + row * pitch + column; }
};

// Calls `use(i, r, row_sum)` for each vertical tap and each row of the block.
template <class Use>
INLINE void row_sums(const Windows& windows, const Block* horizontal, const Use& use) {
  for (i64 first = 0; first < windows.rows(); first += GROUP) {
    Lanes sums[GROUP][ROWS] = {};
    for (i64 j = 0; j < windows.horizontal_taps; ++j) {
      Lanes pixels[GROUP];
      UNROLL for (int g = 0; g < GROUP; ++g) pixels[g] = load_lanes(windows.at(first + g, j));
      UNROLL for (int r = 0; r < ROWS; ++r) {
        UNROLL for (int g = 0; g < GROUP; ++g) sums[g][r] += horizontal[j][r] * pixels[g];
      }
    }
    UNROLL for (int g = 0; g < GROUP; ++g) {
      UNROLL for (int r = 0; r < ROWS; ++r) {
        if (windows.meets(first + g, r)) use(first + g - r, r, sums[g][r]);
      }
    }
  }
}

// Calls `use(j, r, column_sum)` for each horizontal tap and each row of the block.
template <class Use>
INLINE void column_sums(const Windows& windows, const Block* vertical, const Use& use) {
  for (i64 first = 0; first < windows.horizontal_taps; first += GROUP) {
    Lanes sums[GROUP][ROWS] = {};
    const auto add_row = [&](i64 row, bool meets_all) __attribute__((always_inline)) {
      Lanes pixels[GROUP];
      UNROLL for (int g = 0; g < GROUP; ++g) pixels[g] = load_lanes(windows.at(row, first + g));
      UNROLL for (int r = 0; r < ROWS; ++r) {
        if (!meets_all && !windows.meets(row, r)) continue;
        UNROLL for (int g = 0; g < GROUP; ++g) sums[g][r] += vertical[row - r][r] * pixels[g];
      }
    };
    i64 row = 0;
    for (; row < ROWS - 1; ++row) add_row(row, false);
    for (; row < windows.vertical_taps; ++row) add_row(row, true);
    for (; row < windows.rows(); ++row) add_row(row, false);
    UNROLL for (int g = 0; g < GROUP; ++g) {
      if (first + g >= windows.horizontal_taps) continue;
      UNROLL for (int r = 0; r < ROWS; ++r) use(first + g, r, sums[g][r]);
    }
  }
}

// Adds the block's outer products to the rows of its windows from `begin` to before `end`. `corner` is at row `begin`.
// Rows are the inner loop: along a row each load would overlap the store before it, and wait for it.
void scatter(const Windows windows, i64 begin, i64 end, const Block* vertical, const Block* horizontal) {
  for (i64 j = 0; j < windows.horizontal_taps; ++j) {
    Block taps;
    UNROLL for (int r = 0; r < ROWS; ++r) taps[r] = horizontal[j][r];
    for (i64 row = begin; row < end; ++row) {
      Lanes sum{};
      if (windows.meets_all(row)) {
        UNROLL for (int r = 0; r < ROWS; ++r) sum += vertical[row - r][r] * taps[r];
      } else {
        UNROLL for (int r = 0; r < ROWS; ++r) {
          if (windows.meets(row, r)) sum += vertical[row - r][r] * taps[r];
        }
      }
      Real* target = windows.at(row - begin, j);
      store_lanes(target, load_lanes(target) + sum);
    }
  }
}

// The passes that read the input. A task owns a tile of pixels, and for each block and channel of it calls
// `add(windows, channel, first, second, result)` with that block of the three maps.
template <class Add>
bool gather(const Threads& threads, const Map& input, const Map& first, const Map& second, const Map& result,
            const Add& add) {
  const i64 height = result.height, width = result.width;
  const i64 vertical_taps = input.height - height + 1, horizontal_taps = input.width - width + 1;
  const i64 across = divide_up(width, STRIP_WIDTH), per_sample = across * divide_up(height, TILE_HEIGHT);

  return run(threads, result.batch * per_sample, [&](Tasks& tasks) {
    // The last group of sums may reach past the windows.
    const Patch patch(input.planes, least(TILE_HEIGHT, divide_up(height, ROWS) * ROWS) + vertical_taps + GROUP - 2,
                      Strip::block_count(result, 0) * LANES + horizontal_taps + GROUP - 2);
    const Strip firsts(first.planes, width), seconds(second.planes, width), results(result.planes, width);
    if (!patch.allocated() || !firsts.allocated() || !seconds.allocated() || !results.allocated()) return false;
    for (i64 task; tasks.take(task);) {
      const i64 sample = task / per_sample, tile = task % per_sample;
      const i64 top = tile / across * TILE_HEIGHT, x = tile % across * STRIP_WIDTH;
      patch.load(input, sample, top, x);
      for (i64 y = top; y < least(top + TILE_HEIGHT, height); y += ROWS) {
        firsts.load(first, sample, y, x);
        seconds.load(second, sample, y, x);
        for (i64 block = 0; block < Strip::block_count(result, x); ++block) {
          results.clear(block);
          for (i64 channel = 0; channel < input.planes; ++channel) {
            Real* corner = patch.at(channel, y - top, block * LANES);
            const Windows windows{corner, patch.pitch, vertical_taps, horizontal_taps};
            add(windows, channel, firsts[block], seconds[block], results[block]);
          }
        }
        results.store(result, sample, y, x);
      }
    }
    return true;
  });
}

}  // namespace

EXPORT int forward(const Threads& threads, const Map& input, const Map& vertical, const Map& horizontal,
                   const Map& output) {
  return gather(threads, input, vertical, horizontal, output,
                [](const Windows& windows, i64 c, const Block* v, const Block* h, Block* result) {
                  row_sums(windows, h, [&](i64 i, int r, Lanes sum) { result[c][r] += v[i][r] * sum; });
                });
}

EXPORT int vertical_gradient(const Threads& threads, const Map& grad_output, const Map& input, const Map& horizontal,
                             const Map& grad_vertical) {
  return gather(threads, input, grad_output, horizontal, grad_vertical,
                [](const Windows& windows, i64 c, const Block* grad, const Block* h, Block* result) {
                  row_sums(windows, h, [&](i64 i, int r, Lanes sum) { result[i][r] += grad[c][r] * sum; });
                });
}

EXPORT int horizontal_gradient(const Threads& threads, const Map& grad_output, const Map& input, const Map& vertical,
                               const Map& grad_horizontal) {
  return gather(threads, input, grad_output, vertical, grad_horizontal,
                [](const Windows& windows, i64 c, const Block* grad, const Block* v, Block* result) {
                  column_sums(windows, v, [&](i64 j, int r, Lanes sum) { result[j][r] += grad[c][r] * sum; });
                });
}

// A task owns a band of rows of one channel, and visits every pixel whose window reaches into it.
EXPORT int input_gradient(const Threads& threads, const Map& grad_output, const Map& vertical, const Map& horizontal,
                          const Map& grad_input) {
  const i64 width = grad_output.width, channels = grad_input.planes, bands = divide_up(grad_input.height, BAND_HEIGHT);
  const i64 band_height = divide_up(grad_input.height, bands);

  return run(threads, grad_input.batch * bands * channels, [&](Tasks& tasks) {
    const Patch band(1, band_height, divide_up(width, LANES) * LANES + horizontal.planes - 1);
    const Strip grads(1, width), verticals(vertical.planes, width), horizontals(horizontal.planes, width);
    if (!band.allocated() || !grads.allocated() || !verticals.allocated() || !horizontals.allocated()) return false;
    for (i64 task; tasks.take(task);) {
      const i64 channel = task % channels, sample = task / channels / bands;
      const i64 top = task / channels % bands * band_height, bottom = top + band_height;
      band.clear();
      for (i64 y = most(0, top - vertical.planes + 1); y < least(bottom, grad_output.height); y += ROWS) {
        const i64 begin = most(0, top - y), end = least(vertical.planes + ROWS - 1, bottom - y);
        for (i64 x = 0; x < width; x += STRIP_WIDTH) {
          grads.load(grad_output.plane(channel), sample, y, x);
          verticals.load(vertical, sample, y, x);
          horizontals.load(horizontal, sample, y, x);
          for (i64 block = 0; block < Strip::block_count(grad_output, x); ++block) {
            for (i64 i = 0; i < vertical.planes; ++i) {
              UNROLL for (int r = 0; r < ROWS; ++r) verticals[block][i][r] *= grads[block][0][r];
            }
            Real* corner = band.at(0, y + begin - top, x + block * LANES);
            scatter({corner, band.pitch, vertical.planes, horizontal.planes}, begin, end, verticals[block],
                    horizontals[block]);
          }
        }
      }
      band.store(grad_input.plane(channel), sample, top);
    }
    return true;
  });
}
