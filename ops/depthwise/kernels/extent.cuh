// What all depthwise CUDA kernels share. A 2-D convolution is a 3-D one with a single frame.
#pragma once

#include <arithmetic.cuh>

using Element = ELEMENT;

// The weight, the bias and the weight's gradient may be fp32 beside 16-bit maps, which spares autocast's copies.
#ifndef WEIGHT
#define WEIGHT ELEMENT
#endif
using Weight = WEIGHT;

// Rounded as autocast would.
template <class T>
__device__ __forceinline__ Element as_element(T value) {
  if constexpr (same_type<T, Element>) return value;
  else return narrow<Element>(value);
}

struct Extent {
  int frames, height, width;
};
