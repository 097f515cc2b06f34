// The slopes of global response normalisation for norm_backward.cu, and each sample's terms of the weight's and the
// bias's gradient. The gradient of a channel's strength reaches each input in proportion to it. See tables.cuh.

#include "tables.cuh"

extern "C" __global__ void response_norm_slopes(const float* __restrict__ records, const Parameter* __restrict__ weight,
                                                const float* __restrict__ table, float* __restrict__ slopes,
                                                float* __restrict__ terms, const Shape shape) {
  const Group group(shape);
  float total = 0, pull = 0;
  for (int channel = threadIdx.x; channel < shape.channels; channel += blockDim.x) {
    const Vector<float, 2> sums = group.gradient_sums(records, channel);
    const float strength = table[group.at(4, OWN, channel)];
    terms[group.at(2, 0, channel)] = sums.at[1];
    terms[group.at(2, 1, channel)] = sums.at[0];
    total += strength;
    pull += value_or(weight, channel, 1) * sums.at[1] * strength;
  }
  const float typical = sum_over_block(total) / shape.channels + shape.eps;
  pull = sum_over_block(pull) / shape.channels / typical;
  for (int channel = threadIdx.x; channel < shape.channels; channel += blockDim.x) {
    const float strength = table[group.at(4, OWN, channel)], of_scale = terms[group.at(2, 0, channel)];
    const float of_strength = (value_or(weight, channel, 1) * of_scale - pull) / typical;
    terms[group.at(2, 0, channel)] = of_scale * strength / typical;
    slopes[group.at(2, 0, channel)] = 0;
    slopes[group.at(2, 1, channel)] = strength == 0 ? 0 : -of_strength / strength;
  }
}
