// The direct kernels work straight on global memory, and take every shape and dtype.
// A block owns a run of output pixels. A thread takes one part of one group of one pixel at a time.
#pragma once

#include "sampling.cuh"

constexpr int THREADS = 256, WIDEST = 16 / sizeof(Element);

// Calls `body(site, part)`.
template <class Body>
__device__ __forceinline__ void for_each_part(const Shape& shape, Body body) {
  const int first = blockIdx.x * shape.block_pixels, pixels = min(shape.block_pixels, shape.pixels - first);
  for (int task = threadIdx.x; task < pixels * shape.groups.value * shape.parts.value; task += THREADS) {
    Site site;
    int rest = task;
    const int part = shape.parts.split(rest);
    site.group = shape.groups.split(rest);
    rest += first;
    const int u = shape.across.output.split(rest), v = shape.down.output.split(rest);
    site.place(shape, rest, v, u);
    body(site, part);
  }
}
