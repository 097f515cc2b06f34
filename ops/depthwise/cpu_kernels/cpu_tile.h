// The inner loop of all three passes: a tile of results along the width stays in registers while rows of taps and of
// the source pass by. Every value is a vector of channels. Padding is never stored and never multiplied.
#pragma once

#include <lanes.h>

#include "cpu_axis.h"

// With one tap, 14 sums fill the 16 registers of AVX2. A strided tile also needs an address for each sum.
constexpr int WIDEST_DENSE_TILE = 14, WIDEST_STRIDED_TILE = 8;
// Longer running sums of like terms would drift past the fp32 error bound.
constexpr i64 LONGEST_SUM = 256;

// The rows that one call sums over, and the distances between them.
struct Rows {
  i64 planes, rows;
  i64 tap_plane_step, tap_row_step, source_plane_step, source_row_step;
};

// Rows of results that use the same taps. Small kernels do too little per row to pay for a call each.
struct Repeats {
  i64 count, source_step, result_step;
};

struct Tile;
using Multiply = void(const Axis&, const Tile&, const Rows&, const Repeats&, const Lanes* taps, const Lanes* source,
                      Lanes* results);

// Results `result + r * divisor` for r < width. In `body` consecutive terms, all of them read inside the source; in the
// `head` before and the `tail` after, only some do. `tap` and `source` belong to the first result's first body term.
struct Tile {
  i64 result, width, tap, source, head, body, tail;
  i64 rows_per_sum;
  Multiply* multiply;
};

// Where results and terms both advance by one source element, the head and the tail are triangles of known shape.
template <int WIDTH, int STEP = 1>
INLINE void add_head(Lanes* sums, i64 steps, const Lanes* tap, i64 tap_step, const Lanes* row) {
  if constexpr (STEP < WIDTH) {
    if (STEP > steps) return;
    const Lanes factor = *tap;
    asm("" : "+r"(row));  // or the compiler keeps the row's values for the next step, and spills the sums
    UNROLL for (int r = STEP; r < WIDTH; ++r) sums[r] += factor * row[r - STEP];
    add_head<WIDTH, STEP + 1>(sums, steps, tap - tap_step, tap_step, row);
  }
}

template <int WIDTH, int STEP = 1>
INLINE void add_tail(Lanes* sums, i64 steps, const Lanes* tap, i64 tap_step, const Lanes* row_end) {
  if constexpr (STEP < WIDTH) {
    if (STEP > steps) return;
    const Lanes factor = *tap;
    asm("" : "+r"(row_end));
    UNROLL for (int r = 0; r < WIDTH - STEP; ++r) sums[r] += factor * row_end[r + STEP - WIDTH];
    add_tail<WIDTH, STEP + 1>(sums, steps, tap + tap_step, tap_step, row_end);
  }
}

template <int WIDTH, bool DENSE>
INLINE void add_to_tile(const Axis& axis, const Tile& tile, const Rows& rows, const Lanes* taps, const Lanes* source,
                        Lanes* result) {
  // A narrow tile alternates between two sets of sums, or each addition would wait for the one before.
  constexpr int SETS = WIDTH <= 5 ? 2 : 1;
  const i64 stride = DENSE ? 1 : axis.stride, source_step = DENSE ? 1 : axis.source_step, tap_step = axis.tap_step;
  Lanes sums[SETS * WIDTH];
  UNROLL for (int r = 0; r < SETS * WIDTH; ++r) sums[r] = Lanes{};

  for (i64 plane = 0; plane < rows.planes; ++plane) {
    const Lanes* first_tap = taps + plane * rows.tap_plane_step + tile.tap;
    const Lanes* row = source + plane * rows.source_plane_step;
    for (i64 left = rows.rows; left > 0; --left, first_tap += rows.tap_row_step, row += rows.source_row_step) {
      const auto add_edge = [&](i64 first, i64 end) __attribute__((always_inline)) {
        for (i64 k = first; k < end; ++k) {
          const Lanes factor = first_tap[k * tap_step];
          i64 position = tile.source + k * source_step;
          UNROLL for (int r = 0; r < WIDTH; ++r, position += stride) {
            if (uint64_t(position) < uint64_t(axis.sources)) sums[r] += factor * row[position];
          }
        }
      };
      if constexpr (DENSE) add_head<WIDTH>(sums, tile.head, first_tap - tap_step, tap_step, row);
      else add_edge(-tile.head, 0);

      const Lanes *tap = first_tap, *window = row + tile.source;
      const auto add_term = [&](Lanes* set) __attribute__((always_inline)) {
        const Lanes factor = *tap;
        asm("" : "+r"(window));
        UNROLL for (int r = 0; r < WIDTH; ++r) set[r] += factor * window[r * stride];
        tap += tap_step, window += source_step;
      };
      i64 terms = tile.body;
      for (; terms >= SETS; terms -= SETS) {
        UNROLL for (int set = 0; set < SETS; ++set) add_term(sums + set * WIDTH);
      }
      if (SETS > 1 && terms) add_term(sums + (SETS - 1) * WIDTH);

      if constexpr (DENSE) add_tail<WIDTH>(sums + (SETS - 1) * WIDTH, tile.tail, tap, tap_step, row + axis.sources);
      else add_edge(tile.body, tile.body + tile.tail);
    }
  }
  UNROLL for (int r = 0; r < WIDTH; ++r, result += axis.divisor) {
    asm("" : "+r"(result));
    *result += SETS == 1 ? sums[r] : sums[r] + sums[(SETS - 1) * WIDTH + r];
  }
}

template <int WIDTH, bool DENSE>
void multiply_tile(const Axis& axis, const Tile& tile, const Rows& rows, const Repeats& repeats, const Lanes* taps,
                   const Lanes* source, Lanes* results) {
  for (i64 left = repeats.count; left > 0; --left, source += repeats.source_step, results += repeats.result_step) {
    add_to_tile<WIDTH, DENSE>(axis, tile, rows, taps, source, results);
  }
}

template <bool DENSE, int WIDTH = DENSE ? WIDEST_DENSE_TILE : WIDEST_STRIDED_TILE>
Multiply* multiply_for(i64 width) {
  if constexpr (WIDTH > 1) {
    if (width < WIDTH) return multiply_for<DENSE, WIDTH - 1>(width);
  }
  return multiply_tile<WIDTH, DENSE>;
}

// Calls `visit` with tiles that together hold each term of a row once.
template <class Visit>
void for_each_tile(const Axis& axis, const Visit& visit) {
  const bool dense = axis.stride == 1 && axis.source_step == 1;
  // A dense tile's two triangles must not overlap.
  const i64 widest = dense ? least(WIDEST_DENSE_TILE, axis.sources + 1) : WIDEST_STRIDED_TILE;
  // Results that are `divisor` apart use the same taps.
  for (i64 phase = 0; phase < least(axis.divisor, axis.results); ++phase) {
    const Terms all = axis.exact_terms(phase, {0, axis.taps});
    const i64 pieces = divide_up(all.count, LONGEST_SUM), results = divide_up(axis.results - phase, axis.divisor);
    for (i64 piece = 0; piece < pieces; ++piece) {
      const Range terms = part_of(all.count, pieces, piece);
      const i64 start = all.source + terms.first * axis.source_step, span = (terms.count - 1) * axis.source_step;
      const Range live = steps_within(start, axis.stride, results, -span, axis.sources - 1);
      const i64 tiles = divide_up(live.count, widest);
      for (i64 index = 0; index < tiles; ++index) {
        const Range own = part_of(live.count, tiles, index);
        const i64 first = live.first + own.first, source = start + first * axis.stride;
        const i64 reach = (own.count - 1) * axis.stride;
        const Range some = steps_within(source, axis.source_step, terms.count, -reach, axis.sources - 1);
        const Range every = steps_within(source, axis.source_step, terms.count, 0, axis.sources - 1 - reach);
        if (some.count == 0) continue;
        const i64 body_start = least(every.first, some.last() + 1), head = body_start - some.first;
        visit(Tile{phase + first * axis.divisor, own.count, all.tap + (terms.first + body_start) * axis.tap_step,
                   source + body_start * axis.source_step, head, every.count, some.count - head - every.count,
                   LONGEST_SUM / least(some.count, axis.sources),
                   dense ? multiply_for<true>(own.count) : multiply_for<false>(own.count)});
      }
    }
  }
}
