// What all CUDA kernels of DCNv4 share: where a point lies.
//
//   output[n, v, u, g, d] = sum over points k of  weight_k * bilinear(value[n, :, :, g, d], y_k, x_k)
//   x_k = u * stride + origin + scale * (i_k * dilation - middle + offset_k),  and y_k likewise
//
// Tensors are dense, channels last, and aligned to 16 bytes. For each output pixel and group, `offset_mask` has a
// record: an (x, y) offset for each point, then a weight for each.
// Compile-time settings: ELEMENT, KERNEL_HEIGHT, KERNEL_WIDTH, REMOVE_CENTER, and ONE_ROUNDING (whether one
// fused multiply-add, rounded down, gives a displacement well enough).
#pragma once

#include <arithmetic.cuh>

using Element = ELEMENT;
using Real = Sum<Element>;

constexpr int POINTS = KERNEL_HEIGHT * KERNEL_WIDTH - REMOVE_CENTER, RECORD = 3 * POINTS;
constexpr int CENTRE = KERNEL_WIDTH / 2 * KERNEL_HEIGHT + KERNEL_HEIGHT / 2;  // points are listed column by column

struct Axis {
  int input;  // the size of `value`
  int stride, origin, dilation, middle;
  int window, margin;  // a window's size, and how far it starts before its tile's first centre
  Divisor output, tile, tiles;
};

// Made by `_shape` in plans.py.
struct Shape {
  Real scale, scale_remainder;  // their sum is the scale in float64
  Axis down, across;
  int pixels;        // of the output, in all samples
  int channels;      // of a group
  int columns;       // of `offset_mask`
  int vector;        // the most channels that move in one aligned access
  int block_pixels;  // direct kernels
  int sum_bits;      // see sink.cuh
  Divisor groups;
  Divisor parts;  // how many threads, blocks or rounds share a group's work

  // The index of a group's first channel in `value` or in `output`.
  __device__ __forceinline__ i64 channel_at(int pixel, int group) const {
    return i64(pixel) * (groups.value * channels) + group * channels;
  }

  __device__ __forceinline__ i64 record_at(int pixel, int group) const { return i64(pixel) * columns + group * RECORD; }
};

__device__ __forceinline__ int round_down(f32 value) { return __float2int_rd(value); }
__device__ __forceinline__ int round_down(f64 value) { return __double2int_rd(value); }

// A point's position on one axis. Only its displacement from the centre is ever a float, so accuracy does not depend on
// the map's size.
struct Coordinate {
  int floor;
  Real fraction;
  bool inside;  // less than a pixel off the map
  bool lost;    // NaN

  __device__ __forceinline__ Coordinate(const Shape& shape, const Axis& axis, int centre, int step, Real offset) {
    const Real grid = step * axis.dilation - axis.middle, unscaled = grid + offset;
    Real low = shape.scale * unscaled, high = low;
    if constexpr (same_type<Real, f32> && !ONE_ROUNDING) {
      // A long displacement leaves too few bits for its fraction, so this gathers what was rounded away.
      const int nearest = __float2int_rn(low);
      const Real rest = fma(shape.scale, unscaled, -Real(nearest)) +
                        fma(shape.scale, offset - (unscaled - grid), shape.scale_remainder * unscaled);
      floor = u32(centre) + u32(nearest) - (rest < 0);
      fraction = rest + (rest < 0);
      inside = low == low && (floor == -1 ? fraction > 0 : within(floor, axis.input));
    } else {
      // Rounding to nearest could land on a whole pixel, where the offset's gradient jumps.
      if constexpr (ONE_ROUNDING) {
        low = __fmaf_rd(shape.scale, offset, shape.scale * grid);
        high = __fmaf_ru(shape.scale, offset, shape.scale * grid);
      }
      const int whole = round_down(low);
      floor = u32(centre) + u32(whole);
      fraction = low - whole;
      inside = high > Real(-1 - centre) && low < Real(axis.input - centre);
    }
    lost = low != low;
  }

  __device__ __forceinline__ Real coeff(int neighbour) const { return neighbour ? fraction : 1 - fraction; }
};

struct Point {
  Coordinate y, x;
  Real weight;

  __device__ __forceinline__ bool inside() const { return y.inside && x.inside; }

  // The weight of a neighbour. They count row by row.
  __device__ __forceinline__ Real coeff(int corner) const { return weight * y.coeff(corner / 2) * x.coeff(corner % 2); }

  // What a point that is not inside gives: NaN if an offset is, and otherwise 0.
  __device__ __forceinline__ Real absence() const { return y.lost || x.lost ? __uint_as_float(0x7fffffff) : 0; }
};

// One output pixel in one group.
struct Site {
  int pixel, group;
  int first_input;  // the sample's first pixel in `value`
  int centre_y, centre_x;

  __device__ __forceinline__ void place(const Shape& shape, int sample, int v, int u) {
    pixel = (sample * shape.down.output.value + v) * shape.across.output.value + u;
    first_input = sample * shape.down.input * shape.across.input;
    centre_y = v * shape.down.stride + shape.down.origin;
    centre_x = u * shape.across.stride + shape.across.origin;
  }

  __device__ __forceinline__ Point point(const Shape& shape, const Element* record, int k) const {
    const u32 tap = k + (REMOVE_CENTER && k >= CENTRE);
    return {Coordinate(shape, shape.down, centre_y, tap % KERNEL_HEIGHT, widen(record[2 * k + 1])),
            Coordinate(shape, shape.across, centre_x, tap / KERNEL_HEIGHT, widen(record[2 * k])),
            widen(record[2 * POINTS + k])};
  }

  // Calls `body(point)` for each.
  template <class Body>
  __device__ __forceinline__ void for_each_point(const Shape& shape, const Element* record, Body body) const {
#pragma unroll 3
    for (int k = 0; k < POINTS; k++) body(point(shape, record, k));
  }

  // The index of the group's first channel at an input pixel.
  __device__ __forceinline__ i64 input_at(const Shape& shape, int y, int x) const {
    return shape.channel_at(first_input + y * shape.across.input + x, group);
  }

  // Calls `body(corner, index)` for those of an inside point's 2x2 neighbours that the map has.
  template <class Body>
  __device__ __forceinline__ void for_each_neighbour(const Shape& shape, const Point& point, Body body) const {
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
      const int y = point.y.floor + corner / 2, x = point.x.floor + corner % 2;
      if (within(y, shape.down.input) && within(x, shape.across.input)) body(corner, input_at(shape, y, x));
    }
  }
};

// The gradients of a point's x offset, y offset and weight.
struct Slopes {
  Real x, y, weight;

  __device__ __forceinline__ explicit Slopes(Real all) : x(all), y(all), weight(all) {}

  // `factor` is the scale times the weight. For each neighbour, `dots` has its product with the output's gradient.
  __device__ __forceinline__ Slopes(Real factor, const Real (&row_coeffs)[2], const Real (&column_coeffs)[2],
                                    const Real (&dots)[4]) {
    const Real upper = column_coeffs[0] * dots[0] + column_coeffs[1] * dots[1];
    const Real lower = column_coeffs[0] * dots[2] + column_coeffs[1] * dots[3];
    x = factor * (row_coeffs[0] * (dots[1] - dots[0]) + row_coeffs[1] * (dots[3] - dots[2]));
    y = factor * (lower - upper);
    weight = row_coeffs[0] * upper + row_coeffs[1] * lower;
  }

  __device__ __forceinline__ Slopes(const Shape& shape, const Point& point, const Real (&dots)[4])
      : Slopes(shape.scale * point.weight, {point.y.coeff(0), point.y.coeff(1)}, {point.x.coeff(0), point.x.coeff(1)},
               dots) {}

  __device__ __forceinline__ void write(Element* record, int k) const {
    record[2 * k] = narrow<Element>(x);
    record[2 * k + 1] = narrow<Element>(y);
    record[2 * POINTS + k] = narrow<Element>(weight);
  }
};

// Zeroes the columns that follow the last group's record.
__device__ __forceinline__ void clear_padding(Element* gradient, const Shape& shape, const Site& site) {
  if (site.group < shape.groups.value - 1) return;
#pragma unroll 1
  for (int column = shape.groups.value * RECORD; column < shape.columns; column++)
    gradient[shape.record_at(site.pixel, 0) + column] = Element{};
}
