// The second kernel of the forward pass: merges the splits' statistics, moves the running ones, and writes the output.
// See strip.cuh.

#include "activation.cuh"

__device__ __forceinline__ Pair merge(const Place& place, const float* splits) {
  const Floats pivot = place.pair(splits).first;
  Pair sums = {};
  for (int split = place.slot; split < gridDim.y; split += SLOTS) {
    const Pair part = place.pair(splits, split);
    const float count = place.shape.rows_of(split);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const float difference = part.first.at[c] - pivot.at[c];
      sums.first.at[c] += count * difference;
      sums.second.at[c] += part.second.at[c] + count * difference * difference;
    }
  }
  return centred(sum_over_slots(sums), pivot, place.shape.rows);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    norm_forward(const Element* __restrict__ input, const Element* __restrict__ residual,
                 const Element* __restrict__ keep, const float* __restrict__ weight, const float* __restrict__ bias,
                 const float* __restrict__ splits, float* running_mean, float* running_variance, i64* batches,
                 float* __restrict__ saved_moments, Element* __restrict__ output, const Shape shape) {
  const Place place(shape);
  const Pair whole = merge(place, splits);
  Pair moments = whole;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) moments.second.at[c] = 1 / sqrtf(whole.second.at[c] / shape.rows + shape.eps);

  if (place.speaks_for_grid()) {
    place.set_pair(saved_moments, 0, moments);
    auto move = [&](float& running, float value) { running = (1 - shape.momentum) * running + shape.momentum * value; };
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      move(running_mean[place.column + c], whole.first.at[c]);
      move(running_variance[place.column + c], whole.second.at[c] / (shape.rows - 1));
    }
    if (place.column == 0) ++*batches;
  }

  const Affine affine(place, moments, weight, bias);
  auto read = [&](int row) { return read_row<false>(place, row, input, residual, keep); };
  place.for_rows<8 / sizeof(Element), true>(read, [&](int row, const Operands& operands) {
    Floats values;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) values.at[c] = activated(affine.sum(operands, c));
    store(output + place.at(row), rounded(values));
  });
}
