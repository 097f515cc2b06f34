// GroupNorm's offsets and slopes for norm_backward.cu, and each sample's terms of the weight's and the bias's gradient:
//
//   offset = group's mean of scale * g    slope = group's mean of scale * g * (input - mean) / deviation^2
//
// See tables.cuh.

#include "tables.cuh"

extern "C" __global__ void group_norm_slopes(const float* __restrict__ records, const Parameter*,
                                             const float* __restrict__ table, float* __restrict__ slopes,
                                             float* __restrict__ terms, const Shape shape) {
  const Group group(shape);
  const float inverse_deviation = table[group.at(4, OWN, group.start)];
  float offset = 0, slope = 0;
  for (int channel = group.start + threadIdx.x; channel < group.end; channel += blockDim.x) {
    const Vector<float, 2> sums = group.gradient_sums(records, channel);
    const float scale = table[group.at(4, SCALE, channel)], of_weight = sums.at[1] * inverse_deviation;
    terms[group.at(2, 0, channel)] = of_weight;
    terms[group.at(2, 1, channel)] = sums.at[0];
    offset += scale * sums.at[0];
    slope += scale * of_weight;
  }
  const float count = float(shape.pixels) * shape.group_channels;
  offset = sum_over_block(offset) / count;
  slope = sum_over_block(slope) / count * inverse_deviation;
  for (int channel = group.start + threadIdx.x; channel < group.end; channel += blockDim.x) {
    slopes[group.at(2, 0, channel)] = offset;
    slopes[group.at(2, 1, channel)] = slope;
  }
}
