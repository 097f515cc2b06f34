// What the kernels of squeeze-and-excitation share. With the mean of each of a sample's channels,
//
//   hidden = relu(down_weight @ mean + down_bias)    gate = sigmoid(up_weight @ hidden + up_bias)
//
// A block owns one sample. Its table has the gate as its scale, and the mean as its own row. See tables.cuh.
#pragma once

#include "tables.cuh"

struct Widths {
  Shape shape;
  int hidden;
};

// Calls `use(row, product)` once for each row of `matrix @ vector`. Eight lanes share a row.
template <class Use>
__device__ __forceinline__ void for_products(const Parameter* matrix, int rows, int row_pitch, int columns,
                                             int column_pitch, const float* vector, Use use) {
  __syncthreads();
  for (int first = 0; first < rows; first += blockDim.x / 8) {
    const int row = first + threadIdx.x / 8;
    float sum = 0;
    const auto read = [&](int column) { return matrix[row * row_pitch + column * column_pitch]; };
    for_reads<20>(threadIdx.x % 8, row < rows ? columns : 0, 8, read,
                  [&](int column, Parameter weight) { sum += widen(weight) * vector[column]; });
#pragma unroll
    for (int mask = 4; mask; mask /= 2) sum += shuffle_xor(sum, mask);
    if (row < rows && threadIdx.x % 8 == 0) use(row, sum);
  }
}
