// What all CUDA kernels of separable convolution share.
//
//   output[n, c, y, x] = sum over i, j of  vertical[n, i, y, x] * horizontal[n, j, y, x] * input[n, c, y + i, x + j]
//
// Every kernel takes the four tensors in this order, with any strides. It writes one of them, or rather its gradient,
// and then `output` holds the output's gradient.
// Compile-time settings: ELEMENT, V_TAPS and H_TAPS (the filters' lengths), and CHANNELS (how many make a group).
#pragma once

#include <arithmetic.cuh>

using Element = ELEMENT;
using Real = Sum<Element>;

// A plane is a channel of a frame or a tap of a filter.
struct Strides {
  i64 sample, plane, row, column;

  __device__ __forceinline__ i64 at(int n, int p, int y, int x) const {
    return n * sample + p * plane + y * row + x * column;
  }
};

// Made by `_launch` in plans.py.
struct Shape {
  Strides output, input, vertical, horizontal;
  int channels, height, width;  // of the output
  int tile_height;
  Divisor groups, tiles_across, tiles_down;
  int unused;  // rounds the size up to a multiple of 8 bytes
};

// What a block owns: one tile of one sample, in one group of planes. Groups count fastest, as they read the same data.
struct Tile {
  int sample, group, top, left;

  __device__ __forceinline__ Tile(const Shape& shape, int tile_width) {
    sample = blockIdx.x;
    group = shape.groups.split(sample);
    left = shape.tiles_across.split(sample) * tile_width;
    top = shape.tiles_down.split(sample) * shape.tile_height;
  }

  // The group's c-th channel. Past the last one it repeats that, so that loads need no test.
  __device__ __forceinline__ int channel(const Shape& shape, int c) const {
    return min(group * CHANNELS + c, shape.channels - 1);
  }

  __device__ __forceinline__ bool has_channel(const Shape& shape, int c) const {
    return group * CHANNELS + c < shape.channels;
  }
};
