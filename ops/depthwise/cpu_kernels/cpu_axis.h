// The index arithmetic of one axis of a correlation:
//
//   result[o] = sum over t of taps[t] * source[(o * stride + t * dilation - padding) / divisor]
//
// A term counts only if the division is exact and its quotient lies within the source.
#pragma once

#include <tasks.h>

inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
inline i64 most(i64 a, i64 b) { return a > b ? a : b; }
inline i64 divide_down(i64 a, i64 b) { return b == 1 ? a : a / b - (a % b < 0); }
inline i64 divide_up(i64 a, i64 b) { return -divide_down(-a, b); }
inline i64 common_divisor(i64 a, i64 b) { return b ? common_divisor(b, a % b) : a; }

struct Range {
  i64 first, count;
  i64 last() const { return first + count - 1; }
};

// The steps `k` in [0, steps) for which `start + k * step` lies in [low, high].
inline Range steps_within(i64 start, i64 step, i64 steps, i64 low, i64 high) {
  const i64 first = most(0, divide_up(low - start, step));
  return {first, most(0, least(steps - 1, divide_down(high - start, step)) - first + 1)};
}

// One of `parts` nearly equal parts of [0, total).
inline Range part_of(i64 total, i64 parts, i64 index) {
  const i64 size = total / parts, longer = total % parts;
  return {index * size + least(index, longer), size + (index < longer)};
}

// Terms of one result: the k-th multiplies tap `tap + k * tap_step` by source `source + k * source_step`.
struct Terms {
  i64 tap, source, count;
};

struct Axis {
  i64 results, taps, sources, stride, dilation, padding, divisor;
  i64 tap_step = divisor / common_divisor(divisor, dilation);
  i64 source_step = dilation / common_divisor(divisor, dilation);

  // Includes the terms that fall outside the source.
  Terms exact_terms(i64 result, Range window) const {
    const i64 start = result * stride - padding;
    if (divisor == 1) return {window.first, start + window.first * dilation, window.count};
    for (i64 tap = window.first; tap <= window.last() && tap < window.first + tap_step; ++tap) {
      const i64 position = start + tap * dilation;
      if (position % divisor == 0) return {tap, position / divisor, (window.last() - tap) / tap_step + 1};
    }
    return {0, 0, 0};
  }

  Terms terms(i64 result, Range window) const {
    const Terms all = exact_terms(result, window);
    const Range inside = steps_within(all.source, source_step, all.count, 0, sources - 1);
    return {all.tap + inside.first * tap_step, all.source + inside.first * source_step, inside.count};
  }

  // The part of the source that these results and taps read.
  Range reach(Range some_results, Range some_taps) const {
    return steps_within(0, divisor, sources, some_results.first * stride + some_taps.first * dilation - padding,
                        some_results.last() * stride + some_taps.last() * dilation - padding);
  }

  // The input gradient's axis, given the forward's. Its taps are the mirrored kernel.
  Axis transposed() const { return {sources, taps, results, 1, dilation, (taps - 1) * dilation - padding, stride}; }

  // The weight gradient's axis, given the forward's. Its taps are the output's gradient.
  Axis swapped() const { return {taps, results, sources, dilation, stride, padding, 1}; }
};
