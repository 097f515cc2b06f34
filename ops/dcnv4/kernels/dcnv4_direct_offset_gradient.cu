// The gradient of the offsets and weights. A part is one point. See direct.cuh for what a block owns.

#include "direct.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dcnv4_direct_offset_gradient(const Element* __restrict__ grad_output, const Element* __restrict__ value,
                                 const Element* __restrict__ offset_mask, Element* __restrict__ gradient,
                                 const Shape shape) {
  for_each_part(shape, [&](const Site& site, int k) {
    const i64 record = shape.record_at(site.pixel, site.group);
    const Point point = site.point(shape, offset_mask + record, k);
    if (k == 0) clear_padding(gradient, shape, site);
    if (!point.inside()) return Slopes(point.absence()).write(gradient + record, k);

    Real dots[4] = {};
    with_vector<WIDEST>(shape.vector, [&](auto vector) {
      constexpr int COUNT = decltype(vector)::VALUE;
      for (int first = 0; first < shape.channels; first += COUNT) {
        const auto upstream =
            load<Bits<Element, COUNT>>(grad_output + shape.channel_at(site.pixel, site.group) + first);
        site.for_each_neighbour(shape, point, [&](int corner, i64 index) {
          const auto neighbour = load<Bits<Element, COUNT>>(value + index + first);
#pragma unroll
          for (int c = 0; c < COUNT; c++) dots[corner] += widen(upstream.get(c)) * widen(neighbour.get(c));
        });
      }
    });
    Slopes(shape, point, dots).write(gradient + record, k);
  });
}
