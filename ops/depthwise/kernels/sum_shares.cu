// total[i] = the sum over k of shares[k, i], in a fixed order.
//
// A block owns 32 neighbouring totals. Its warps take turns through the shares.
// Compile-time settings: ELEMENT.

#include <arithmetic.cuh>

struct Shape {
  int totals, shares;
};

extern "C" __global__ void sum_shares(const Sum<ELEMENT>* __restrict__ shares, ELEMENT* __restrict__ total,
                                      const Shape shape) {
  f64* warp_sums = reinterpret_cast<f64*>(shared_memory());
  const int warps = blockDim.x / 32, index = blockIdx.x * 32 + threadIdx.x % 32;
  f64 sum = 0;
  if (index < shape.totals) {
#pragma unroll 4
    for (int share = threadIdx.x / 32; share < shape.shares; share += warps)
      sum += shares[i64(share) * shape.totals + index];
  }
  warp_sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || index >= shape.totals) return;
  for (int warp = 1; warp < warps; warp++) sum += warp_sums[32 * warp + threadIdx.x];
  total[index] = narrow<ELEMENT>(sum);
}
