// The first kernel of the backward pass. With g the gradient of the normalised input, it writes each split's sums of g
// and of g * (input - mean). See strip.cuh.

#include "activation.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    norm_gradient_sums(const Element* __restrict__ input, const Element* __restrict__ residual,
                       const Element* __restrict__ keep, const float* __restrict__ weight,
                       const float* __restrict__ bias, const float* __restrict__ moments,
                       const Element* __restrict__ grad_output, float* __restrict__ splits, const Shape shape) {
  const Place place(shape);
  const Affine affine(place, place.pair(moments), weight, bias);
  Pair sums = {};
  auto read = [&](int row) { return read_row<true>(place, row, input, residual, keep, grad_output); };
  place.for_rows<GRADIENT_AHEAD, false>(read, [&](int, const Operands& operands) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const float g = operands.keep * affine.grad_sum(operands, c);
      sums.first.at[c] += g;
      sums.second.at[c] += g * affine.deviation(operands, c);
    }
  });
  sums = sum_over_slots(sums);
  if (place.speaks_for_block()) place.set_pair(splits, blockIdx.y, sums);
}
