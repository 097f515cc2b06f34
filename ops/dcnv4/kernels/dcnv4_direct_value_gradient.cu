// The values' gradient, with one atomic for each point, neighbour and part. A part is a vector of up to 4 channels.
// See direct.cuh for what a block owns.

#include "direct.cuh"
#include "sink.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dcnv4_direct_value_gradient(const Element* __restrict__ grad_output, const Element* __restrict__ offset_mask,
                                void* sums, u32* exponents, const Shape shape) {
  const Sink sink{sums, exponents, shape.sum_bits};
  with_vector<(WIDEST < 4 ? WIDEST : 4)>(shape.vector, [&](auto vector) {
    constexpr int COUNT = decltype(vector)::VALUE;
    for_each_part(shape, [&](const Site& site, int part) {
      const int channel = part * COUNT;
      const auto upstream =
          load<Bits<Element, COUNT>>(grad_output + shape.channel_at(site.pixel, site.group) + channel);
      site.for_each_point(shape, offset_mask + shape.record_at(site.pixel, site.group), [&](const Point& point) {
        if (point.inside()) sink.spread(shape, site, point, channel, upstream);
      });
    });
  });
}
