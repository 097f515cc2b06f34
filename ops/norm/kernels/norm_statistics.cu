// The first kernel of the forward pass: each split's means and sums of squared deviations. It also counts the batch.
// blockIdx.y is the branch. See tiles.cuh.

#include "tiles.cuh"
#include "moments.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    norm_statistics(EACH(const Input* __restrict__ input), EACH(i64* batches), float* __restrict__ records,
                    const Shape shape) {
  const Place place(shape);
  const Input *const inputs[] = {EACH(input)}, *input = inputs[0];
#pragma unroll
  for (int b = 1; b < BRANCHES; b++) input = kept(b == blockIdx.y ? inputs[b] : input);
  const auto read = [&](int index) {
    InputTile tile;
    tile.read(place, input, index);
    return tile;
  };
  InputTile pivots;
  if (place.has_tiles) pivots.read(place, input, place.first);
  const float pivot = place.has_channel() ? widen(input[place.at<PLANAR_INPUT>(place.first, place.channel)]) : 0;

  float own[2][COLUMNS] = {}, sums[2];
  place.for_tiles<false>(read, [] {}, [&](int, const InputTile& tile) {
    FOR_VALUES(c, p) {
      const float difference = tile(c, p) - pivots(c, 0);
      own[0][c] += difference;
      own[1][c] += difference * difference;
    }
  });
  sum_over_slots(place, own, sums);
  if (!place.has_channel()) return;

  const float count = place.tiles * PIXELS;
  const Moments moments = centred(sums[0], sums[1], pivot, count);
  records[statistic_at(shape, place.record, 2 * blockIdx.y) + place.channel] = moments.mean;
  records[statistic_at(shape, place.record, 2 * blockIdx.y + 1) + place.channel] = moments.squares;
  if (place.channel > 0 || blockIdx.y > 0) return;
  records[statistic_at(shape, place.record, 2 * BRANCHES)] = count;
  i64* const counters[] = {EACH(batches)};
#pragma unroll
  for (int b = 0; b < BRANCHES; b++)
    if (counters[b] && place.record == 0) ++*counters[b];
}
