// Turns the repeatable sums of sink.cuh into the values' gradient. A thread owns one element.

#include "fixed_point.cuh"

using Element = ELEMENT;

struct Sizes {
  int last_block;  // how many elements it has
  int sum_bits;
};

extern "C" __global__ void dcnv4_from_fixed_point(const i64* __restrict__ sums, const u32* __restrict__ exponents,
                                                  Element* __restrict__ gradient, const Sizes sizes) {
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x >= sizes.last_block) return;
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 exponent = exponents[index];
  const f64 sum = exponent == NOT_FINITE ? __longlong_as_double(sums[index])
                                         : sums[index] / steps_per_one(exponent, sizes.sum_bits);
  gradient[index] = narrow<Element>(sum);
}
