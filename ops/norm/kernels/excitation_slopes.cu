// The gradient of each mean, as an offset for norm_backward.cu. `terms` gets each sample's gradients of the gates and
// then of the hidden units, both before their activation. See excitation.cuh.

#include "excitation.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    excitation_slopes(const float* __restrict__ records, const Parameter* __restrict__ down_weight,
                      const Parameter* __restrict__ up_weight, const float* __restrict__ table,
                      const float* __restrict__ hidden, float* __restrict__ slopes, float* __restrict__ terms,
                      const Widths widths) {
  const Shape& shape = widths.shape;
  const Group group(shape);
  float *const of_gates = reinterpret_cast<float*>(shared_memory()), *const of_hidden = of_gates + shape.channels;
  terms += i64(group.sample) * (shape.channels + widths.hidden);
  hidden += i64(group.sample) * widths.hidden;
  for (int channel = threadIdx.x; channel < shape.channels; channel += blockDim.x) {
    const float gate = table[group.at(4, SCALE, channel)];
    terms[channel] = of_gates[channel] = group.gradient_sums(records, channel).at[1] * gate * (1 - gate);
    slopes[group.at(2, 1, channel)] = 0;
  }
  for_products(up_weight, widths.hidden, 1, shape.channels, widths.hidden, of_gates, [&](int unit, float sum) {
    terms[shape.channels + unit] = of_hidden[unit] = hidden[unit] <= 0 ? 0 : sum;
  });
  for_products(down_weight, shape.channels, 1, widths.hidden, shape.channels, of_hidden,
               [&](int channel, float sum) { slopes[group.at(2, 0, channel)] = -sum / shape.pixels; });
}
