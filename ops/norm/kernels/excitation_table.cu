// Each sample's gates, and the hidden units for the backward pass. See excitation.cuh.

#include "excitation.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    excitation_table(const float* __restrict__ records, const Parameter* __restrict__ down_weight,
                     const Parameter* __restrict__ down_bias, const Parameter* __restrict__ up_weight,
                     const Parameter* __restrict__ up_bias, float* __restrict__ table, float* __restrict__ saved,
                     const Widths widths) {
  const Shape& shape = widths.shape;
  const Group group(shape);
  float *const means = reinterpret_cast<float*>(shared_memory()), *const hidden = means + shape.channels;
  for (int channel = threadIdx.x; channel < shape.channels; channel += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < shape.splits; split++) {
      const float* const record = group.statistics(records, split);
      sum += record[2 * shape.channels] * record[channel];
    }
    table[group.at(4, OWN, channel)] = means[channel] = sum / shape.pixels;
    table[group.at(4, MEAN, channel)] = table[group.at(4, SHIFT, channel)] = 0;
  }
  for_products(down_weight, widths.hidden, shape.channels, shape.channels, 1, means, [&](int unit, float sum) {
    sum += value_or(down_bias, unit, 0);
    saved[i64(group.sample) * widths.hidden + unit] = hidden[unit] = sum < 0 ? 0 : sum;
  });
  for_products(up_weight, shape.channels, widths.hidden, widths.hidden, 1, hidden, [&](int channel, float sum) {
    table[group.at(4, SCALE, channel)] = 1 / (1 + power_of_two(-1.442695041f * (sum + value_or(up_bias, channel, 0))));
  });
}
