// DCNv4 on a CPU. For one output pixel and group, with G the output's gradient, m a point's weight, and b the bilinear
// bilinear coefficient of each of the point's four neighbours:
//
//   output[d]                 = sum over points and neighbours of m * b * value[neighbour, d]
//   grad_value[neighbour, d] += m * b * G[d]
//   dot[neighbour]            = sum over d of G[d] * value[neighbour, d]
//   grad_m                    = sum over neighbours of b * dot
//   grad_offset               = offset_scale * m * sum over neighbours of b's slope * dot
//
// Tensors are contiguous with channels last. A vector's lanes are channels of one group. A forward task owns a row of
// the output, and a backward task one group of one sample, so each sum has one order whatever the number of threads.
//
// Each entry point returns 0 if memory ran out.

#include "cpu_points.h"

namespace {

struct Tensors {
  const Element *value, *offset_mask;
  Element* output;                         // in backward, its gradient
  Element *grad_value, *grad_offset_mask;  // null if not asked for
};

// Calls `use(first channel, count)` for each vector of a group. Whole vectors get code of their own.
template <class Use>
INLINE void each_vector(i64 channels, const Use& use) {
  i64 first = 0;
  for (; first + LANES <= channels; first += LANES) use(first, LANES);
  if (first < channels) use(first, int(channels - first));
}

// Adds to `sums`, the value gradient of the group with `pitch` numbers for each pixel.
INLINE void scatter(const Geometry& g, const Point* points, const Element* grad, Real* sums, i64 pitch) {
  each_vector(g.group_channels, [&](i64 first, int count) __attribute__((always_inline)) {
    const Lanes lanes = load_first(grad + first, count);
    for (const Point* point = points; point < points + g.points; ++point) {
      const Lanes weighted = lanes * point->weight;
      point->each_neighbour(g, [&](int, i64 pixel, Real coeff) __attribute__((always_inline)) {
        Real* target = sums + pixel * pitch + first;
        store_lanes(target, load_lanes(target) + weighted * coeff);
      });
    }
  });
}

// Writes the group's part of one pixel's `grad_offset_mask`.
INLINE void point_gradients(const Geometry& g, const Point* points, const Element* grad, const Element* value,
                            const Element* end, Real* result) {
  const i64 channels = g.channels();
  for (i64 k = 0; k < g.points; ++k) {
    const Point& point = points[k];
    Real &by_x = result[2 * k], &by_y = result[2 * k + 1], &by_weight = result[2 * g.points + k];
    if (!point.neighbours) {
      by_x = by_y = by_weight = point.weight;
      continue;
    }
    Lanes products[4] = {};
    each_vector(g.group_channels, [&](i64 first, int count) __attribute__((always_inline)) {
      const Lanes lanes = load_first(grad + first, count);
      point.each_neighbour(g, [&](int corner, i64 pixel, Real) __attribute__((always_inline)) {
        products[corner] += lanes * load_first(value + pixel * channels + first, count, end);
      });
    });
    const Real x = point.x, y = point.y, factor = Real(g.offset_scale) * point.weight;
    const Lanes upper = products[0] * (1 - x) + products[1] * x, lower = products[2] * (1 - x) + products[3] * x;
    by_x = factor * sum_lanes((products[1] - products[0]) * (1 - y) + (products[3] - products[2]) * y);
    by_y = factor * sum_lanes(lower - upper);
    by_weight = sum_lanes(upper * (1 - y) + lower * y);
  }
}

}  // namespace

EXPORT int forward(const Threads& threads, const Geometry& g, const Tensors& tensors) {
  const i64 channels = g.channels();
  const Element* end = tensors.value + g.batch * g.pixels() * channels;
  return run(threads, g.batch * g.y.out_size, [&](Tasks& tasks) {
    const Locator locator(g);
    if (!locator.allocated()) return false;
    for (i64 row; tasks.take(row);) {
      const Element* sample = tensors.value + row / g.y.out_size * g.pixels() * channels;
      for (i64 u = 0, v = row % g.y.out_size; u < g.x.out_size; ++u) {
        const i64 position = row * g.x.out_size + u;
        for (i64 group = 0; group < g.groups; ++group) {
          const Point* points = locator.locate(tensors.offset_mask + position * g.columns + 3 * g.points * group, v, u);
          const Element* value = sample + group * g.group_channels;
          Element* output = tensors.output + position * channels + group * g.group_channels;
          each_vector(g.group_channels, [&](i64 first, int count) __attribute__((always_inline)) {
            Lanes total{};
            for (const Point* point = points; point < points + g.points; ++point) {
              Lanes sum{};
              point->each_neighbour(g, [&](int, i64 pixel, Real coeff) __attribute__((always_inline)) {
                sum += load_first(value + pixel * channels + first, count, end) * coeff;
              });
              total += sum * point->weight;
            }
            store_first(output + first, total, count);
          });
        }
      }
    }
    return true;
  });
}

EXPORT int backward(const Threads& threads, const Geometry& g, const Tensors& tensors) {
  const i64 channels = g.channels(), per_group = 3 * g.points, pitch = whole_vectors(g.group_channels);
  const i64 padding_bytes = (g.columns - per_group * g.groups) * sizeof(Element);
  const Element* end = tensors.value + g.batch * g.pixels() * channels;
  return run(threads, g.batch * g.groups, [&](Tasks& tasks) {
    const Locator locator(g);
    const Buffer<Real> sums(tensors.grad_value ? g.pixels() * pitch : 0), gradients(whole_vectors(per_group));
    if (!locator.allocated() || !sums || !gradients) return false;
    memset(gradients, 0, whole_vectors(per_group) * sizeof(Real));
    for (i64 task; tasks.take(task);) {
      // Threads that work at once take different samples, and so write to different cache lines.
      const i64 sample = task % g.batch, group = task / g.batch;
      const i64 first_value = sample * g.pixels() * channels + group * g.group_channels;
      if (tensors.grad_value) memset(sums, 0, g.pixels() * pitch * sizeof(Real));
      for (i64 v = 0, position = sample * g.y.out_size * g.x.out_size; v < g.y.out_size; ++v) {
        for (i64 u = 0; u < g.x.out_size; ++u, ++position) {
          const i64 first_column = position * g.columns + per_group * group;
          const Point* points = locator.locate(tensors.offset_mask + first_column, v, u);
          const Element* grad = tensors.output + position * channels + group * g.group_channels;
          if (tensors.grad_value) scatter(g, points, grad, sums, pitch);
          if (!tensors.grad_offset_mask) continue;
          point_gradients(g, points, grad, tensors.value + first_value, end, gradients);
          Element* target = tensors.grad_offset_mask + first_column;
          narrow(gradients, target, per_group);
          if (group == g.groups - 1) memset(target + per_group, 0, padding_bytes);
        }
      }
      for (i64 pixel = 0; tensors.grad_value && pixel < g.pixels(); ++pixel) {
        narrow(sums + pixel * pitch, tensors.grad_value + first_value + pixel * channels, g.group_channels);
      }
    }
    return true;
  });
}
