// The formula of strip.cuh for one element. Forward and backward share it, so they agree on which sums are positive.
#pragma once

#include "strip.cuh"

struct Normal {
  float below, density;  // of the standard normal distribution
};

// Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8. With `erff` the kernels would be bound by arithmetic.
__device__ __forceinline__ Normal normal_at(float z) {
  const float density = 0.3989422804f * __expf(-0.5f * z * z), t = __fdividef(1, 1 + 0.2316419f * fabsf(z));
  const float series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = density * t * series;
  return {z < 0 ? tail : 1 - tail, density};
}

__device__ __forceinline__ float activated(float sum) {
  if constexpr (ACTIVATION == RELU) return sum < 0 ? 0 : sum;
  else if constexpr (ACTIVATION == GELU) return sum * normal_at(sum).below;
  else return sum;
}

__device__ __forceinline__ float gradient_of_sum(float sum, float gradient) {
  if constexpr (ACTIVATION == RELU) return sum <= 0 ? 0 : gradient;
  else if constexpr (ACTIVATION == GELU) {
    const Normal normal = normal_at(sum);
    return gradient * (normal.below + sum * normal.density);
  } else return gradient;
}

struct Operands {
  Piece input, residual, grad_output;
  float keep;
};

// A thread's columns. `moments` holds the means and the inverse standard deviations.
struct Affine {
  Floats mean, scale, shift;

  __device__ __forceinline__ Affine(const Place& place, const Pair& moments, const float* weight, const float* bias)
      : mean(moments.first), scale(place.columns_of(weight)), shift(place.columns_of(bias)) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) scale.at[c] *= moments.second.at[c];
  }

  __device__ __forceinline__ float deviation(const Operands& row, int c) const {
    return widen(row.input.get(c)) - mean.at[c];
  }

  __device__ __forceinline__ float sum(const Operands& row, int c) const {
    const float normalised = fmaf(deviation(row, c), scale.at[c], shift.at[c]);
    return RESIDUAL ? fmaf(row.keep, normalised, widen(row.residual.get(c))) : row.keep * normalised;
  }

  __device__ __forceinline__ float grad_sum(const Operands& row, int c) const {
    return gradient_of_sum(sum(row, c), widen(row.grad_output.get(c)));
  }
};

template <bool GRADIENT>
__device__ __forceinline__ Operands read_row(const Place& place, int row, const Element* input, const Element* residual,
                                             const Element* keep, const Element* grad_output = nullptr) {
  Operands operands = {load<Piece>(input + place.at(row)), {}, {}, place.keep_of(keep, row)};
  if constexpr (RESIDUAL) operands.residual = load<Piece>(residual + place.at(row));
  if constexpr (GRADIENT) operands.grad_output = load<Piece>(grad_output + place.at(row));
  return operands;
}

// Keeps the backward kernels within 64 registers.
constexpr int GRADIENT_AHEAD = sizeof(Element) == 2 && !RESIDUAL ? 4 : 2;
