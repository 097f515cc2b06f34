// The second kernel of the backward pass. With g as in norm_gradient_sums.cu, and x = (input - mean) / deviation:
//
//   grad_bias = sum of g    grad_weight = sum of g * x
//   grad_input = weight / deviation * (g - (grad_bias + x * grad_weight) / rows)
//
// Without an activation the residual's gradient is `grad_output` itself, so RESIDUAL is off. See strip.cuh.

#include "activation.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    norm_backward(const Element* __restrict__ input, const Element* __restrict__ residual,
                  const Element* __restrict__ keep, const float* __restrict__ weight, const float* __restrict__ bias,
                  const float* __restrict__ saved_moments, const Element* __restrict__ grad_output,
                  const float* __restrict__ splits, Element* __restrict__ grad_input,
                  Element* __restrict__ grad_residual, float* __restrict__ grad_weight, float* __restrict__ grad_bias,
                  const Shape shape) {
  const Place place(shape);
  Pair sums = {};
  for (int split = place.slot; split < gridDim.y; split += SLOTS) {
    const Pair part = place.pair(splits, split);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) sums.first.at[c] += part.first.at[c], sums.second.at[c] += part.second.at[c];
  }
  sums = sum_over_slots(sums);

  const Pair moments = place.pair(saved_moments);
  Floats offset, slope;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    sums.second.at[c] *= moments.second.at[c];
    offset.at[c] = sums.first.at[c] / shape.rows;
    slope.at[c] = sums.second.at[c] / shape.rows * moments.second.at[c];
  }
  if (place.speaks_for_grid()) {
    store(grad_bias + place.column, sums.first);
    store(grad_weight + place.column, sums.second);
  }

  const Affine affine(place, moments, weight, bias);
  auto read = [&](int row) { return read_row<true>(place, row, input, residual, keep, grad_output); };
  place.for_rows<GRADIENT_AHEAD, true>(read, [&](int row, const Operands& operands) {
    Floats of_sum, of_input;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      of_sum.at[c] = affine.grad_sum(operands, c);
      const float g = operands.keep * of_sum.at[c];
      of_input.at[c] = affine.scale.at[c] * (g - offset.at[c] - slope.at[c] * affine.deviation(operands, c));
    }
    store(grad_input + place.at(row), rounded(of_input));
    if constexpr (RESIDUAL) store(grad_residual + place.at(row), rounded(of_sum));
  });
}
