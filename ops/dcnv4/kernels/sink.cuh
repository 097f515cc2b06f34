// Where the terms of the values' gradient are summed: global memory, zeroed beforehand. STAGE says how.
//
// FLOATS adds them as they come. Its rounding depends on their order, so a repeatable result takes two launches:
// EXPONENTS finds the largest exponent among each element's terms, and INTEGERS adds the terms in 64-bit fixed point,
// scaled so that none exceeds 2^sum_bits. dcnv4_from_fixed_point.cu then scales back.
#pragma once

#include "fixed_point.cuh"
#include "sampling.cuh"

enum Stage { FLOATS, EXPONENTS, INTEGERS };

struct Sink {
  void* sums;
  u32* exponents;
  int sum_bits;

  template <int COUNT>
  __device__ __forceinline__ void add(i64 index, const Vector<Real, COUNT>& terms) const {
    if constexpr (STAGE == FLOATS && COUNT == 4 && same_type<Real, f32>) {
      atomic_add(static_cast<Real*>(sums) + index, terms);
    } else {
#pragma unroll
      for (int c = 0; c < COUNT; c++) add(index + c, terms.at[c]);
    }
  }

  __device__ __forceinline__ void add(i64 index, Real term) const {
    if constexpr (STAGE == FLOATS) {
      atomic_add(static_cast<Real*>(sums) + index, term);
    } else if constexpr (STAGE == EXPONENTS) {
      atomic_max(exponents + index, exponent_of(term));
    } else if (const u32 exponent = exponents[index]; exponent != NOT_FINITE) {
      atomic_add(static_cast<u64*>(sums) + index, u64(__double2ll_rn(term * steps_per_one(exponent, sum_bits))));
    } else if (exponent_of(term) == NOT_FINITE) {
      atomic_add(static_cast<f64*>(sums) + index, f64(term));
    }
  }

  // Hands COUNT channels of the output's gradient, from `channel` on, to an inside point's neighbours.
  template <int COUNT>
  __device__ __forceinline__ void spread(const Shape& shape, const Site& site, const Point& point, int channel,
                                         const Bits<Element, COUNT>& upstream) const {
    site.for_each_neighbour(shape, point, [&](int corner, i64 index) {
      Vector<Real, COUNT> terms;
#pragma unroll
      for (int c = 0; c < COUNT; c++) terms.at[c] = point.coeff(corner) * widen(upstream.get(c));
      add(index + channel, terms);
    });
  }
};
