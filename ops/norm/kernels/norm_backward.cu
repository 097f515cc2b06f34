// The second kernel of the backward pass. With g as in norm_gradient_sums.cu, and x = (input - mean) / deviation:
//
//   grad_bias = layer_scale * sum of g    grad_weight = layer_scale * sum of g * x
//   grad_input = scale * (g - mean of g - x * mean of g * x)
//
// With a TABLE, `records` holds each sample's offsets and slopes. Without an activation the residual's gradient is
// `grad_output` itself, so RESIDUAL is off. A gradient without a place is left out. See tiles.cuh.

#include "epilogue.cuh"

struct Gradients {
  Parameter *layer_scale, *weight[BRANCHES], *bias[BRANCHES];
};

struct Record {
  float sums[1 + BRANCHES];
};

__device__ __forceinline__ void put(Parameter* values, int channel, float value) {
  if (values) values[channel] = narrow<Parameter>(value);
}

__device__ __forceinline__ void set_slopes(const Place& place, const Parameters& parameters,
                                           const Gradients& gradients, const float* saved, const float* records) {
  const Shape& shape = place.shape;
  const int channel = place.channel;
  Channel own;
  if (place.has_channel()) own.read(place, parameters, saved);
  const float count = saved[statistic_at(shape, 0, 2 * BRANCHES)];
  float sums[1 + BRANCHES] = {};
  const auto read = [&](int index) {
    Record record;
#pragma unroll
    for (int i = 0; i <= BRANCHES; i++)
      record.sums[i] = records[(i64(index) * (1 + BRANCHES) + i) * shape.channels + channel];
    return record;
  };
  const int end = place.has_part() ? shape.records : 0;
  for_reads<(BRANCHES > 2 ? 1 : 4)>(place.part, end, shape.parts, read, [&](int, const Record& record) {
#pragma unroll
    for (int i = 0; i <= BRANCHES; i++) sums[i] += record.sums[i];
  });
  sum_over_parts(place, sums);
  if (!place.has_channel()) return;

  own.apply(place);
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    const float inverse_deviation = own.inverse_deviation[b];
    const float per_value = coefficient(place, of_branch(b, SCALE)) / count;
    sums[1 + b] *= inverse_deviation;
    coefficient(place, of_branch(b, OFFSET)) = per_value * sums[0];
    coefficient(place, of_branch(b, SLOPE)) = per_value * sums[1 + b] * inverse_deviation;
  }
  if (!place.opens_segment) return;
  float of_gain = 0;
#pragma unroll
  for (int b = 0; b < BRANCHES; b++) {
    put(gradients.weight[b], channel, own.gain * sums[1 + b]);
    put(gradients.bias[b], channel, own.gain * sums[0]);
    of_gain += own.weight[b] * sums[1 + b];
    if (parameters.bias[b]) of_gain += own.bias[b] * sums[0];
  }
  put(gradients.layer_scale, channel, of_gain);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    norm_backward(EACH(const Input* __restrict__ input), const Output* __restrict__ residual,
                  const Output* __restrict__ keep, const Parameter* layer_scale, EACH(const Parameter* weight),
                  EACH(const Parameter* bias), const float* __restrict__ saved, const Output* __restrict__ grad_output,
                  const float* __restrict__ records, EACH(Input* __restrict__ grad_input),
                  Output* __restrict__ grad_residual, Parameter* grad_layer_scale, EACH(Parameter* grad_weight),
                  EACH(Parameter* grad_bias), const Shape shape) {
  const Place place(shape);
  const Maps maps = {{EACH(input)}, residual, keep, grad_output};
  Input* const grad_inputs[] = {EACH(grad_input)};
  Affine affine;
  const auto prepare = [&] {
    const Parameters parameters = {layer_scale, {EACH(weight)}, {EACH(bias)}};
    if (shape.source != TABLE) {
      set_slopes(place, parameters, {grad_layer_scale, {EACH(grad_weight)}, {EACH(grad_bias)}}, saved, records);
    } else if (place.has_channel()) {
      const float* const own = records + 2LL * shape.channels * place.segment + place.channel;
      const float offset = own[0], slope = own[shape.channels];
      apply_table(place, saved);
      coefficient(place, OFFSET) = offset;
      coefficient(place, SLOPE) = slope;
    }
    affine.start(place);
  };
  const auto read = [&](int index) { return maps.read<true>(place, index); };
  place.for_tiles<true>(read, prepare, [&](int index, const Operands& tile) {
    Values g;
    affine.gradients(g, tile, place, index, grad_residual);
#pragma unroll
    for (int b = 0; b < BRANCHES; b++) {
      if (!grad_inputs[b]) continue;
      const Columns mean = affine[of_branch(b, MEAN)], scale = affine[of_branch(b, SCALE)];
      const Columns offset = affine[of_branch(b, OFFSET)], slope = affine[of_branch(b, SLOPE)];
      Values values;
      FOR_VALUES(c, p) {
        values[c][p] = scale.at[c] * g[c][p] - offset.at[c] - slope.at[c] * (tile.input[b](c, p) - mean.at[c]);
      }
      InputTile::write(place, grad_inputs[b], index, values);
    }
  });
}
