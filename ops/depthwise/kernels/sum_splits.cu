// total[i] = the sum over k of splits[k, i], in a fixed order.
//
// A block owns 32 neighbouring totals. Its warps take turns through the splits.
// Compile-time settings: ELEMENT.

#include <arithmetic.cuh>

struct Shape {
  int totals, splits;
};

extern "C" __global__ void sum_splits(const Sum<ELEMENT>* __restrict__ splits, ELEMENT* __restrict__ total,
                                      const Shape shape) {
  f64* warp_sums = reinterpret_cast<f64*>(shared_memory());
  const int warps = blockDim.x / 32, index = blockIdx.x * 32 + threadIdx.x % 32;
  f64 sum = 0;
  if (index < shape.totals) {
    const auto read = [&](int split) { return splits[i64(split) * shape.totals + index]; };
    for_reads<4>(threadIdx.x / 32, shape.splits, warps, read, [&](int, auto term) { sum += term; });
  }
  warp_sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || index >= shape.totals) return;
  for (int warp = 1; warp < warps; warp++) sum += warp_sums[32 * warp + threadIdx.x];
  total[index] = narrow<ELEMENT>(sum);
}
