// A three-dimensional correlation of staged boxes. See cpu_axis.h for its formula.
#pragma once

#include <buffer.h>

#include "cpu_staging.h"
#include "cpu_tile.h"

// Totals in double precision, for sums of unbounded length. An array, because no register is this wide.
struct Totals {
  double lanes[LANES];
};

INLINE void accumulate(Totals& total, Lanes part) {
  DoubleLanes sum;
  memcpy(&sum, &total, sizeof sum);
  sum += __builtin_convertvector(part, DoubleLanes);
  memcpy(&total, &sum, sizeof sum);
}

INLINE Lanes rounded(const Totals& total) {
  DoubleLanes sum;
  memcpy(&sum, &total, sizeof sum);
  return __builtin_convertvector(sum, Lanes);
}

class Correlation {
 public:
  const Axis depth, height, width;

  Correlation(const Axis& depth, const Axis& height, const Axis& width)
      : depth(depth), height(height), width(width), tile_count(count_tiles(width)), tiles(tile_count) {
    Tile* next = tiles;
    if (next) for_each_tile(width, [&](const Tile& tile) { *next++ = tile; });
  }

  bool allocated() const { return tiles != nullptr; }
  Box all_taps() const { return {{0, depth.taps}, {0, height.taps}}; }
  Box all_results() const { return {{0, depth.results}, {0, height.results}}; }
  Box reach(const Box& results, const Box& taps) const {
    return {depth.reach(results.planes, taps.planes), height.reach(results.rows, taps.rows)};
  }

  // Adds the terms of the taps in `tap_box` to the results in `result_box`. `source` holds the reach of the two.
  // `Sum` is `Lanes`, or `Totals` if there is no divisor.
  template <class Sum>
  void add(Sum* results, const Box& result_box, const Lanes* taps, const Box& tap_box, const Lanes* source) const {
    const Box source_box = reach(result_box, tap_box);
    const i64 tap_plane = tap_box.rows.count * width.taps, source_plane = source_box.rows.count * width.sources;
    Rows rows{0, 0, depth.tap_step * tap_plane, height.tap_step * width.taps, depth.source_step * source_plane,
              height.source_step * width.sources};

    const i64 phases = height.divisor;
    for (i64 phase = 0; phase < least(phases, result_box.rows.count); ++phase) {
      Repeats repeats{0, height.stride * width.sources, phases * width.results};
      for (i64 row = phase; row < result_box.rows.count; row += repeats.count * phases) {
        const Terms in_height = height.terms(result_box.rows.first + row, tap_box.rows);
        repeats.count = 1;
        if (in_height.count == 0) continue;
        if constexpr (std::is_same_v<Sum, Lanes>) {
          for (i64 next = row + phases; next < result_box.rows.count; next += phases, ++repeats.count) {
            const Terms other = height.terms(result_box.rows.first + next, tap_box.rows);
            if (other.tap != in_height.tap || other.count != in_height.count) break;
          }
        }
        const Lanes* row_taps = taps + (in_height.tap - tap_box.rows.first) * width.taps;
        const Lanes* row_source = source + (in_height.source - source_box.rows.first) * width.sources;
        for (i64 plane = 0; plane < result_box.planes.count; ++plane) {
          const Terms in_depth = depth.terms(result_box.planes.first + plane, tap_box.planes);
          if (in_depth.count == 0) continue;
          add_rows(results + (plane * result_box.rows.count + row) * width.results, in_depth.count, in_height.count,
                   rows, repeats, row_taps + (in_depth.tap - tap_box.planes.first) * tap_plane,
                   row_source + (in_depth.source - source_box.planes.first) * source_plane);
        }
      }
    }
  }

 private:
  const i64 tile_count;
  const Buffer<Tile> tiles;

  static i64 count_tiles(const Axis& axis) {
    i64 count = 0;
    for_each_tile(axis, [&](const Tile&) { ++count; });
    return count;
  }

  // Sums `planes` x `height` rows into each row of results, in pieces of at most LONGEST_SUM terms.
  template <class Sum>
  INLINE void add_rows(Sum* results, i64 planes, i64 height, Rows& rows, const Repeats& repeats, const Lanes* taps,
                       const Lanes* source) const {
    for (const Tile* tile = tiles; tile < tiles + tile_count; ++tile) {
      const i64 limit = tile->rows_per_sum;
      const i64 planes_at_once = planes * height <= limit ? planes : most(1, limit / height);
      for (i64 plane = 0; plane < planes; plane += planes_at_once) {
        for (i64 row = 0; row < height; row += limit) {
          rows.planes = least(planes_at_once, planes - plane), rows.rows = least(limit, height - row);
          const Lanes* first_tap = taps + plane * rows.tap_plane_step + row * rows.tap_row_step;
          const Lanes* first_source = source + plane * rows.source_plane_step + row * rows.source_row_step;
          if constexpr (std::is_same_v<Sum, Lanes>) {
            tile->multiply(width, *tile, rows, repeats, first_tap, first_source, results + tile->result);
          } else {
            Lanes sums[WIDEST_DENSE_TILE];
            UNROLL for (int r = 0; r < WIDEST_DENSE_TILE; ++r) sums[r] = Lanes{};
            tile->multiply(width, *tile, rows, repeats, first_tap, first_source, sums);
            for (i64 r = 0; r < tile->width; ++r) accumulate(results[tile->result + r], sums[r]);
          }
        }
      }
    }
  }
};
