// The activations and their derivatives. Setting: ACTIVATION.
#pragma once

enum Activation { NONE, RELU, RELU6, GELU, SILU, HARDSWISH };

struct Normal {
  float below, density;  // of the standard normal distribution
};

// Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8. With `erff` the kernels would be bound by arithmetic.
__device__ __forceinline__ Normal normal_at(float z) {
  const float density = 0.3989422804f * power_of_two(-0.7213475204f * z * z);
  const float t = reciprocal(1 + 0.2316419f * fabsf(z));
  const float series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = density * t * series;
  return {z < 0 ? tail : 1 - tail, density};
}

__device__ __forceinline__ float sigmoid(float z) { return reciprocal(1 + power_of_two(-1.442695041f * z)); }

// Comparisons rather than `min` and `max`, which would hide a NaN.
__device__ __forceinline__ float activated(float sum) {
  if constexpr (ACTIVATION == RELU) return sum < 0 ? 0 : sum;
  else if constexpr (ACTIVATION == RELU6) return sum < 0 ? 0 : sum > 6 ? 6 : sum;
  else if constexpr (ACTIVATION == GELU) return sum * normal_at(sum).below;
  else if constexpr (ACTIVATION == SILU) return sum * sigmoid(sum);
  else if constexpr (ACTIVATION == HARDSWISH) return sum * min(max(sum * (1 / 6.f) + 0.5f, 0.f), 1.f);
  else return sum;
}

__device__ __forceinline__ float gradient_of_sum(float sum, float gradient) {
  if constexpr (ACTIVATION == RELU) return sum <= 0 ? 0 : gradient;
  else if constexpr (ACTIVATION == RELU6) return sum <= 0 || sum >= 6 ? 0 : gradient;
  else if constexpr (ACTIVATION == GELU) {
    const Normal normal = normal_at(sum);
    return gradient * (normal.below + sum * normal.density);
  } else if constexpr (ACTIVATION == SILU) {
    const float gate = sigmoid(sum);
    return gradient * gate * (1 + sum * (1 - gate));
  } else if constexpr (ACTIVATION == HARDSWISH) {
    return sum <= -3 ? 0 : sum < 3 ? gradient * (sum * (1 / 3.f) + 0.5f) : gradient;
  } else return gradient;
}
