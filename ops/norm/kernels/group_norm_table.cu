// GroupNorm's coefficients, from the mean and the variance of a whole group. The table's own row holds the inverse
// deviation. See tables.cuh.

#include "tables.cuh"
#include "moments.cuh"

extern "C" __global__ void group_norm_table(const float* __restrict__ records, const Parameter* __restrict__ weight,
                                            const Parameter* __restrict__ bias, float* __restrict__ table,
                                            const Shape shape) {
  const Group group(shape);
  const float pivot = group.statistics(records, 0)[group.start];
  float differences = 0, squares = 0;
  for (int index = threadIdx.x; index < shape.splits * shape.group_channels; index += blockDim.x) {
    const float* const record = group.statistics(records, index / shape.group_channels);
    const int channel = group.start + index % shape.group_channels;
    include(differences, squares, pivot, record[2 * shape.channels],
            {record[channel], record[shape.channels + channel]});
  }
  const float count = float(shape.pixels) * shape.group_channels;
  differences = sum_over_block(differences);
  const Moments moments = centred(differences, sum_over_block(squares), pivot, count);
  const float inverse_deviation = 1 / sqrtf(moments.squares / count + shape.eps);
  for (int channel = group.start + threadIdx.x; channel < group.end; channel += blockDim.x) {
    table[group.at(4, MEAN, channel)] = moments.mean;
    table[group.at(4, SCALE, channel)] = value_or(weight, channel, 1) * inverse_deviation;
    table[group.at(4, SHIFT, channel)] = value_or(bias, channel, 0);
    table[group.at(4, OWN, channel)] = inverse_deviation;
  }
}
