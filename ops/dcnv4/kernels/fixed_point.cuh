// The scale of a 64-bit fixed-point sum, from the largest exponent among its terms. Exponents are biased as a double's.
#pragma once

#include <arithmetic.cuh>

// With this exponent the sum's 64 bits are a double: that of the infinite and NaN terms, whose order does not matter.
constexpr u32 NOT_FINITE = 2047;

__device__ __forceinline__ u32 exponent_of(f64 term) { return __double_as_longlong(term) >> 52 & NOT_FINITE; }

// Holding the exponent above 63 keeps this number and its inverse normal.
__device__ __forceinline__ f64 steps_per_one(u32 exponent, int sum_bits) {
  return __longlong_as_double(i64(1023 + sum_bits + 1022 - max(exponent, 64u)) << 52);
}
