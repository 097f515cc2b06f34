// Cuts a map into boxes that fit the cache, and enough of them to occupy every thread.
#pragma once

#include "cpu_staging.h"

constexpr i64 TASKS_PER_THREAD = 4;

class Partition {
 public:
  // The axes' results are cut. Whole maps alone would already make `maps` tasks.
  Partition(const Axis& depth, const Axis& height, const Axis& width, i64 maps, i64 threads)
      : planes(depth.results), rows(height.results) {
    constexpr i64 MOST_PIXELS = (128 << 10) / sizeof(Lanes), FEWEST_PIXELS = 256;
    const i64 row_pixels = most(width.results, width.sources * height.sources / rows);
    const i64 fair_share = planes * rows * row_pixels / divide_up(threads * TASKS_PER_THREAD, maps);
    const i64 box_rows = most(1, least(MOST_PIXELS, most(FEWEST_PIXELS, fair_share)) / row_pixels);
    // Neighbouring boxes stage their common border twice, so a box is several borders thick.
    const i64 border = fair_share < MOST_PIXELS ? 1 : 4;
    row_parts = divide_up(rows, most(box_rows, border * overlap(height)));
    plane_parts = divide_up(planes, most(most(1, box_rows / rows), border * overlap(depth)));

    const i64 box_planes = divide_up(planes, plane_parts), box_height = divide_up(rows, row_parts);
    result_pixels = box_planes * box_height * width.results;
    source_pixels = widest_reach(depth, box_planes) * widest_reach(height, box_height) * width.sources;
  }

  i64 result_pixels, source_pixels;  // the most that one box needs
  i64 count() const { return plane_parts * row_parts; }
  Box operator[](i64 index) const {
    return {part_of(planes, plane_parts, index / row_parts), part_of(rows, row_parts, index % row_parts)};
  }

 private:
  i64 planes, rows, plane_parts, row_parts;

  static i64 overlap(const Axis& axis) { return (axis.taps - 1) * axis.dilation / axis.stride; }
  static i64 widest_reach(const Axis& axis, i64 results) {
    return least(axis.sources, ((results - 1) * axis.stride + (axis.taps - 1) * axis.dilation) / axis.divisor + 1);
  }
};
