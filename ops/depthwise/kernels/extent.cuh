// What all depthwise CUDA kernels share. A 2-D convolution is a 3-D one with a single frame.
#pragma once

#include <arithmetic.cuh>

using Element = ELEMENT;

struct Extent {
  int frames, height, width;
};
