// With x = (input - mean) / deviation, and g = grad_output * weight:
//
//   grad_input = (g - mean of g - x * mean of g * x) / deviation
//
// Blocks take turns at the rows. Each writes its terms of the weight's and the bias's gradient, the sums of
// grad_output * x and of grad_output. See rows.cuh.

#include "rows.cuh"

struct Operands {
  Row<Input> input;
  Row<Output> grad_output;
  Vector<float, 2> moments = {};
};

__device__ __forceinline__ void write_terms(const Lane& lane, const Floats& own, float* terms) {
  float* const table = reinterpret_cast<float*>(shared_memory());
  const int channels = lane.shape.channels;
  __syncthreads();
  FOR_ITEMS(i) {
    if (lane.has(i)) FOR_COLUMNS(c) table[lane.slot * channels + lane.column(i) + c] = own[i][c];
  }
  __syncthreads();
  for (int channel = threadIdx.x; channel < channels; channel += THREADS) {
    float sum = 0;
#pragma unroll 4
    for (int slot = 0; slot < lane.slots(); slot++) sum += table[slot * channels + channel];
    terms[channel] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    layer_norm_backward(const Input* __restrict__ input, const Parameter* __restrict__ weight,
                        const float* __restrict__ moments, const Output* __restrict__ grad_output,
                        Input* __restrict__ grad_input, float* __restrict__ terms, const Shape shape) {
  const Lane lane(shape);
  const auto read = [&](int row) {
    Operands operands;
    if (row < shape.rows) {
      operands.input.read(lane, input, row);
      operands.grad_output.read(lane, grad_output, row);
      operands.moments = load<Vector<float, 2>>(moments + 2LL * row);
    }
    return operands;
  };
  const int step = gridDim.x * lane.slots();
  Operands next = read(blockIdx.x * lane.slots() + lane.slot);
  Row<Parameter> scale;
  if (weight) scale.read(lane, weight);

  Floats of_weight = {}, of_bias = {};
#pragma unroll 1
  for (int first = blockIdx.x * lane.slots(); first < shape.rows; first += step) {
    const int row = first + lane.slot;
    const Operands now = next;
    next = read(row + step);
    const float mean = now.moments.at[0], inverse_deviation = now.moments.at[1];
    const auto x = [&](int i, int c) { return (now.input(i, c) - mean) * inverse_deviation; };
    const auto g = [&](int i, int c) { return now.grad_output(i, c) * (weight ? scale(i, c) : 1); };
    float sums[2] = {};
    FOR_ITEMS(i) FOR_COLUMNS(c) {
      sums[0] += g(i, c);
      sums[1] += g(i, c) * x(i, c);
      of_weight[i][c] += now.grad_output(i, c) * x(i, c);
      of_bias[i][c] += now.grad_output(i, c);
    }
    if (!grad_input) continue;
    lane.sum(sums);
    const float offset = sums[0] / shape.channels, slope = sums[1] / shape.channels;
    if (row < shape.rows) {
      Row<Input>::write(lane, grad_input, row,
                        [&](int i, int c) { return (g(i, c) - offset - x(i, c) * slope) * inverse_deviation; });
    }
  }
  if (!terms) return;
  write_terms(lane, of_weight, terms + 2LL * blockIdx.x * shape.channels);
  write_terms(lane, of_bias, terms + (2LL * blockIdx.x + 1) * shape.channels);
}
