// What the kernels share that turn a sample's records into the coefficients of epilogue.cuh, where those depend on
// several channels. A block owns one group of channels of one sample.
//
// Setting: PARAMETER.
#pragma once

#include <arithmetic.cuh>

using Parameter = PARAMETER;
enum Row { MEAN, SCALE, SHIFT, OWN };

struct Shape {
  int channels, pixels, group_channels;
  Divisor groups;
  int splits;  // of a sample
  float eps;
};

struct Group {
  const Shape& shape;
  int sample, start, end;

  __device__ __forceinline__ explicit Group(const Shape& shape) : shape(shape), sample(blockIdx.x) {
    start = shape.groups.split(sample) * shape.group_channels;
    end = start + shape.group_channels;
  }

  // In a tensor with `rows` rows of channels for each sample.
  __device__ __forceinline__ i64 at(int rows, int row, int channel) const {
    return (i64(sample) * rows + row) * shape.channels + channel;
  }

  // As norm_statistics.cu writes it: means, squared deviations, count.
  __device__ __forceinline__ const float* statistics(const float* records, int split) const {
    return records + (i64(sample) * shape.splits + split) * (2LL * shape.channels + 1);
  }

  // Adds up the splits of norm_gradient_sums.cu.
  __device__ __forceinline__ Vector<float, 2> gradient_sums(const float* records, int channel) const {
    records += 2LL * sample * shape.splits * shape.channels + channel;
    Vector<float, 2> sums = {};
#pragma unroll 8
    for (i64 split = 0; split < shape.splits; split++) {
      sums.at[0] += records[2 * split * shape.channels];
      sums.at[1] += records[(2 * split + 1) * shape.channels];
    }
    return sums;
  }
};

__device__ __forceinline__ float value_or(const Parameter* values, int channel, float otherwise) {
  return values ? widen(values[channel]) : otherwise;
}

// Gives every thread the sum over the block, through 128 bytes of shared memory.
__device__ __forceinline__ float sum_over_block(float value) {
  float* const of_warps = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int mask = 16; mask; mask /= 2) value += shuffle_xor(value, mask);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; warp++) sum += of_warps[warp];
  return sum;
}
