// The output. A part is one vector of channels. See direct.cuh for what a block owns.

#include "direct.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dcnv4_direct_forward(const Element* __restrict__ value, const Element* __restrict__ offset_mask,
                         Element* __restrict__ output, const Shape shape) {
  with_vector<WIDEST>(shape.vector, [&](auto vector) {
    constexpr int COUNT = decltype(vector)::VALUE;
    for_each_part(shape, [&](const Site& site, int part) {
      Real sums[COUNT] = {}, absent = 0;
      site.for_each_point(shape, offset_mask + shape.record_at(site.pixel, site.group), [&](int, const Point& point) {
        if (!point.inside()) {
          absent += point.absence();
          return;
        }
        Bits<Element, COUNT> neighbours[2][2] = {};
        site.for_each_neighbour(shape, point, [&](int row, int column, i64 index) {
          neighbours[row][column] = load<Bits<Element, COUNT>>(value + index + part * COUNT);
        });
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
          const Real weight = point.weight * point.y.share(corner / 2) * point.x.share(corner % 2);
#pragma unroll
          for (int c = 0; c < COUNT; c++) sums[c] += weight * widen(neighbours[corner / 2][corner % 2].get(c));
        }
      });
      Bits<Element, COUNT> result;
#pragma unroll
      for (int c = 0; c < COUNT; c++) result.set(c, narrow<Element>(sums[c] + absent));
      store(output + shape.channel_at(site.pixel, site.group) + part * COUNT, result);
    });
  });
}
