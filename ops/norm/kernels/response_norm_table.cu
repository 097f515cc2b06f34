// The coefficients of global response normalisation, with all channels in one group:
//
//   scale = 1 + weight * strength / (mean strength + eps)    shift = bias
//
// A channel's strength is its L2 norm, which the table's own row holds. See tables.cuh.

#include "tables.cuh"

extern "C" __global__ void response_norm_table(const float* __restrict__ records, const Parameter* __restrict__ weight,
                                               const Parameter* __restrict__ bias, float* __restrict__ table,
                                               const Shape shape) {
  const Group group(shape);
  float total = 0;
  for (int channel = threadIdx.x; channel < shape.channels; channel += blockDim.x) {
    float squares = 0;
#pragma unroll 4
    for (int split = 0; split < shape.splits; split++) {
      const float* const record = group.statistics(records, split);
      const float of_mean = record[2 * shape.channels] * record[channel] * record[channel];
      // An infinite mean has no deviations, and leaves the other channels finite.
      squares += of_mean > 3e38f ? of_mean : of_mean + record[shape.channels + channel];
    }
    total += table[group.at(4, OWN, channel)] = sqrtf(squares);
  }
  const float typical = sum_over_block(total) / shape.channels + shape.eps;
  for (int channel = threadIdx.x; channel < shape.channels; channel += blockDim.x) {
    table[group.at(4, MEAN, channel)] = 0;
    table[group.at(4, SCALE, channel)] = 1 + value_or(weight, channel, 1) * table[group.at(4, OWN, channel)] / typical;
    table[group.at(4, SHIFT, channel)] = value_or(bias, channel, 0);
  }
}
