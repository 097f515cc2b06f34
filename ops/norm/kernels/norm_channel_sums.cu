// Each split's sum of each channel, as the terms of a bias's gradient for sum_terms.cu. See tiles.cuh.

#include "tiles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    norm_channel_sums(const Input* __restrict__ input, float* __restrict__ terms, const Shape shape) {
  const Place place(shape);
  const auto read = [&](int index) {
    InputTile tile;
    tile.read(place, input, index);
    return tile;
  };
  float own[1][COLUMNS] = {}, sums[1];
  place.for_tiles<false>(read, [] {}, [&](int, const InputTile& tile) { FOR_VALUES(c, p) own[0][c] += tile(c, p); });
  sum_over_slots(place, own, sums);
  if (place.has_channel()) terms[(2LL * place.record + 1) * shape.channels + place.channel] = sums[0];
}
