// output = (input - mean) / sqrt(variance + eps) * weight + bias, with each row's mean and biased variance.
// It saves the mean and the inverse deviation. See rows.cuh.

#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    layer_norm_forward(const Input* __restrict__ input, const Parameter* __restrict__ weight,
                       const Parameter* __restrict__ bias, float* __restrict__ moments, Output* __restrict__ output,
                       const Shape shape) {
  const Lane lane(shape);
  const int row = blockIdx.x * lane.slots() + lane.slot;
  Row<Input> x;
  if (row < shape.rows) x.read(lane, input, row);

  float sum[1] = {}, squares[1] = {};
  FOR_ITEMS(i) FOR_COLUMNS(c) sum[0] += x(i, c);
  lane.sum(sum);
  const float mean = sum[0] / shape.channels;
  FOR_ITEMS(i) {
    if (lane.has(i)) FOR_COLUMNS(c) squares[0] += (x(i, c) - mean) * (x(i, c) - mean);
  }
  lane.sum(squares);
  if (row >= shape.rows) return;

  const float inverse_deviation = 1 / sqrtf(squares[0] / shape.channels + shape.eps);
  if (lane.index == 0) store(moments + 2LL * row, Vector<float, 2>{mean, inverse_deviation});
  Row<Parameter> scale, shift;
  if (weight) scale.read(lane, weight);
  if (bias) shift.read(lane, bias);
  Row<Output>::write(lane, output, row, [&](int i, int c) {
    return (x(i, c) - mean) * inverse_deviation * (weight ? scale(i, c) : 1) + shift(i, c);
  });
}
