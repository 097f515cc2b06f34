// Takes a block through `steps` boxes of a tensor:
//   load(step, buffer)  starts to copy one into shared memory
//   prepare()           runs once, while the first copies are in flight
//   use(step, buffer)   sees all that those two did
// With a `lookahead` of 1, the next box loads into a second buffer meanwhile.
#pragma once

#include "extent.cuh"

template <class Load, class Prepare, class Use>
__device__ __forceinline__ void pipeline(int steps, int lookahead, Load load, Prepare prepare, Use use) {
#pragma unroll 1
  for (int step = -lookahead; step < steps; step++) {
    await_copies();
    __syncthreads();
    if (step + lookahead < steps) load(step + lookahead, step + 1 & lookahead);
    commit_copies();
    if (step == -lookahead) prepare();
    if (!lookahead) {
      await_copies();
      __syncthreads();
    }
    if (step >= 0) use(step, step & lookahead);
  }
}

// The boxes are dealt into gridDim.y splits.
__device__ __forceinline__ int boxes_in_split(int boxes) { return (boxes - 1 - blockIdx.y) / gridDim.y + 1; }
__device__ __forceinline__ int box_in_split(int turn) { return blockIdx.y + turn * gridDim.y; }
