// The output. A part is one vector of channels. See direct.cuh for what a block owns.

#include "direct.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dcnv4_direct_forward(const Element* __restrict__ value, const Element* __restrict__ offset_mask,
                         Element* __restrict__ output, const Shape shape) {
  with_vector<WIDEST>(shape.vector, [&](auto vector) {
    constexpr int COUNT = decltype(vector)::VALUE;
    for_each_part(shape, [&](const Site& site, int part) {
      Real sums[COUNT] = {}, absent = 0;
      site.for_each_point(shape, offset_mask + shape.record_at(site.pixel, site.group), [&](const Point& point) {
        if (!point.inside()) {
          absent += point.absence();
          return;
        }
        Bits<Element, COUNT> neighbours[4] = {};
        site.for_each_neighbour(shape, point, [&](int corner, i64 index) {
          neighbours[corner] = load<Bits<Element, COUNT>>(value + index + part * COUNT);
        });
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
#pragma unroll
          for (int c = 0; c < COUNT; c++) sums[c] += point.coeff(corner) * widen(neighbours[corner].get(c));
        }
      });
      Bits<Element, COUNT> result;
#pragma unroll
      for (int c = 0; c < COUNT; c++) result.set(c, narrow<Element>(sums[c] + absent));
      store(output + shape.channel_at(site.pixel, site.group) + part * COUNT, result);
    });
  });
}
