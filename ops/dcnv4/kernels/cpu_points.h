// Where a group's points lie, and the moves of partly filled vectors that groups of any width need.
#pragma once

#include <math.h>

// Groups have few channels, and would leave wider vectors partly empty.
#if defined(__AVX512F__) && !defined(VECTOR_BYTES)
#define VECTOR_BYTES 32
#endif

#include "buffer.h"
#include "lanes.h"
#include "tasks.h"

struct Axis {
  i64 size, out_size, taps, stride, padding, dilation;

  i64 center() const { return dilation * (taps - 1) / 2; }
  i64 anchor(i64 position) const { return position * stride - padding + center(); }
};

struct Geometry {
  Axis y, x;
  i64 batch, groups, group_channels, points, columns;
  double offset_scale;

  i64 pixels() const { return y.size * x.size; }
  i64 channels() const { return groups * group_channels; }
};

INLINE i64 whole_vectors(i64 count) { return (count + LANES - 1) / LANES * LANES; }

// The first `count` lanes. The others are zero, and their memory is not touched.
INLINE Lanes load_first(const Element* source, int count) {
  if (count == LANES) return load_lanes(source);
  Element part[LANES];
  UNROLL for (int lane = 0; lane < LANES; ++lane) part[lane] = lane < count ? source[lane] : Element{};
  return load_lanes(part);
}

// The same, but faster wherever the tensor, which stops at `end`, has a whole vector to read.
INLINE Lanes load_first(const Element* source, int count, const Element* end) {
  if (count == LANES || end - source < LANES) return load_first(source, count);
  Lanes index;
  UNROLL for (int lane = 0; lane < LANES; ++lane) index[lane] = lane;
  using Mask = decltype(index < index);
  return Lanes(Mask(load_lanes(source)) & (index < Lanes{} + Real(count)));
}

INLINE void store_first(Element* target, Lanes lanes, int count) {
  if (count == LANES) return store_lanes(target, lanes);
  Element part[LANES];
  store_lanes(part, lanes);
  UNROLL for (int lane = 0; lane < LANES; ++lane) {
    if (lane < count) target[lane] = part[lane];
  }
}

// `source` holds whole vectors.
INLINE void narrow(const Real* source, Element* target, i64 count) {
  for (i64 first = 0; first < count; first += LANES) {
    store_first(target + first, load_lanes(source + first), int(count - first < LANES ? count - first : LANES));
  }
}

template <int BYTES = VECTOR_BYTES>
INLINE Real sum_lanes(const void* lanes) {
  typedef Real Half __attribute__((vector_size(BYTES / 2)));
  Half sum, upper;
  memcpy(&sum, lanes, BYTES / 2);
  memcpy(&upper, static_cast<const char*>(lanes) + BYTES / 2, BYTES / 2);
  sum += upper;
  if constexpr (BYTES == 2 * sizeof(Real)) {
    return load_bytes<Real>(&sum);
  } else {
    return sum_lanes<BYTES / 2>(&sum);
  }
}

INLINE Real sum_lanes(Lanes lanes) { return sum_lanes(&lanes); }

struct Point {
  i64 pixel;            // the upper left neighbour, which may be outside the map
  Real x, y;            // how far past it the point lies
  Real weight;          // with no neighbours: NaN if an offset is, else zero
  unsigned neighbours;  // a bit for each one inside the map, row by row

  // Calls `use(corner, pixel, coeff)`. Skipping the others, not multiplying them by zero, keeps a NaN from spreading.
  template <class Use>
  INLINE void each_neighbour(const Geometry& g, const Use& use) const {
    const Real right = x, below = y;
    const i64 first = pixel;
    const unsigned inside = neighbours;
    if (inside & 1) use(0, first, (1 - right) * (1 - below));
    if (inside & 2) use(1, first + 1, right * (1 - below));
    if (inside & 4) use(2, first + g.x.size, (1 - right) * below);
    if (inside & 8) use(3, first + g.x.size + 1, right * below);
  }
};

// One thread's room for the points of one pixel and group.
class Locator {
 public:
  explicit Locator(const Geometry& g)
      : g(g), grid(2 * g.points), numbers(whole_vectors(3 * g.points)), points(g.points) {
    if (!allocated()) return;
    const bool removes_center = g.points < g.x.taps * g.y.taps;
    for (i64 k = 0; k < g.points; ++k) {
      const i64 tap = k + (removes_center && k >= g.x.taps / 2 * g.y.taps + g.y.taps / 2);
      grid[2 * k] = double(tap / g.y.taps * g.x.dilation - g.x.center());
      grid[2 * k + 1] = double(tap % g.y.taps * g.y.dilation - g.y.center());
    }
  }

  bool allocated() const { return grid && numbers && points; }

  // In double, because rounding a point onto a whole pixel would give its offset the slope of the wrong side.
  INLINE const Point* locate(const Element* offset_mask, i64 v, i64 u) const {
    const Real* own = widened(offset_mask);
    const i64 count = g.points, width = g.x.size, height = g.y.size, x0 = g.x.anchor(u), y0 = g.y.anchor(v);
    const double scale = g.offset_scale, left = -1 - x0, right = width - x0, top = -1 - y0, bottom = height - y0;
    for (i64 k = 0; k < count; ++k) {
      const double x = (grid[2 * k] + own[2 * k]) * scale, y = (grid[2 * k + 1] + own[2 * k + 1]) * scale;
      if (x > left && x < right && y > top && y < bottom) {
        const double whole_x = floor(x), whole_y = floor(y);
        const i64 column = x0 + i64(whole_x), row = y0 + i64(whole_y);
        const unsigned across = (column >= 0) | (column + 1 < width) << 1;
        const unsigned down = (row >= 0) | (row + 1 < height) << 2;
        points[k] = {row * width + column, Real(x - whole_x), Real(y - whole_y), own[2 * count + k], across * down};
      } else {
        points[k] = {0, 0, 0, x != x || y != y ? Real(NAN) : 0, 0};
      }
    }
    return points;
  }

 private:
  template <class T>
  INLINE const Real* widened(const T* source) const {
    if constexpr (std::is_same_v<T, Real>) {
      return source;
    } else {
      for (i64 first = 0, count = 3 * g.points; first < count; first += LANES) {
        store_lanes(numbers + first, load_first(source + first, int(count - first < LANES ? count - first : LANES)));
      }
      return numbers;
    }
  }

  const Geometry& g;
  const Buffer<double> grid;  // (x, y) about the window's centre
  const Buffer<Real> numbers;
  const Buffer<Point> points;
};
