// The gradients of the two layers of excitation.cuh, from the terms of excitation_slopes.cu.
//
// blockIdx.y is the layer. A thread sums one weight's products over the batch, and a row's first also its bias's.
// Setting: PARAMETER.

#include <arithmetic.cuh>

struct Shape {
  int batch;
  Divisor channels, hidden;
};

extern "C" __global__ void excitation_gradients(const float* __restrict__ terms, const float* __restrict__ table,
                                                const float* __restrict__ hidden, PARAMETER* down_weight,
                                                PARAMETER* down_bias, PARAMETER* up_weight, PARAMETER* up_bias,
                                                const Shape shape) {
  const int channels = shape.channels.value, units = shape.hidden.value, index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= channels * units) return;
  const bool is_up = blockIdx.y;
  int row = index;
  const int column = is_up ? shape.hidden.split(row) : shape.channels.split(row);
  const float* const inputs = (is_up ? hidden : table + 3 * channels) + column;  // the means are a table's last row
  const i64 input_pitch = is_up ? units : 4 * channels;
  terms += is_up ? row : channels + row;
  float of_weight = 0, of_bias = 0;
  const auto read = [&](i64 sample) {
    return Vector<float, 2>{terms[sample * (channels + units)], inputs[sample * input_pitch]};
  };
  for_reads<16>(0, shape.batch, 1, read, [&](int, const Vector<float, 2>& pair) {
    of_weight += pair.at[0] * pair.at[1];
    of_bias += pair.at[0];
  });
  if (PARAMETER* const weight = is_up ? up_weight : down_weight) weight[index] = narrow<PARAMETER>(of_weight);
  if (PARAMETER* const bias = is_up ? up_bias : down_bias; bias && column == 0) bias[row] = narrow<PARAMETER>(of_bias);
}
