// Means and variances from sums around a pivot. Squaring the raw values would lose a variance under a large mean.
#pragma once

struct Moments {
  float mean, squares;  // the sum of squared deviations
};

// From the sums of `count` differences from `pivot`, and of their squares.
__device__ __forceinline__ Moments centred(float differences, float squares, float pivot, float count) {
  const float shift = differences / count, rest = squares - shift * differences;
  return {pivot + shift, rest < 0 ? 0 : rest};  // `max` would hide a NaN
}

// Adds `count` values with these moments to such sums.
__device__ __forceinline__ void include(float& differences, float& squares, float pivot, float count, Moments part) {
  const float difference = part.mean - pivot;
  differences += count * difference;
  squares += part.squares + count * difference * difference;
}
