// The input gradient of a depthwise convolution on CUDA cores. Per axis:
//
//   dx[n, c, i] = sum over m < multiplier and taps t of  dy[n, c * multiplier + m, o] * w[c * multiplier + m, t]
//
// wherever o = (i + padding - t * dilation) / stride is whole. Runs (see runs.cuh) lie in dx. They start on
// multiples of STRIDE, so the compiler knows which taps each column meets; with long strides a run is one column.
// Compile-time settings: those of runs.cuh, and PHASE, which is padding % STRIDE, or 0 for runs of one column.

#include "runs.cuh"

// The window of dy, relative to the column that the run's first column meets through the first tap.
constexpr int LOWEST = -(((TAPS - 1) * DILATION - PHASE + STRIDE * STRIDE) / STRIDE - STRIDE);
constexpr int HIGHEST = (PHASE + RUN - 1) / STRIDE;

// Visits the taps of one axis that reach position `padded` of the padded input, with their output positions.
// Lanes skip straight to their own taps, so rows of unlike parity do not wait for each other.
template <class Visit>
__device__ __forceinline__ void visit_taps(int padded, const Divisor& stride, int dilation, int taps, int size, Visit visit) {
#pragma unroll 1
  for (int tap = 0;; tap++) {
    int position;
#pragma unroll 1
    for (;; tap++) {
      position = padded - tap * dilation;
      if (tap >= taps || position < 0) return;
      if (stride.split(position) == 0 && position < size) break;
    }
    visit(tap, position);
  }
}

// The unused bias gives it the signature of banded_forward, which computes the same at stride 1.
extern "C" __global__ void __launch_bounds__(256)
direct_input_gradient(const Element* __restrict__ dy, const Element* __restrict__ w, const Element*, Element* __restrict__ dx,
                      const Shape shape) {
  const int multiplier = shape.multiplier.value, width = WHOLE_ROW ? TAPS : shape.kernel.width;
  const Share share(shape, blockIdx.x);
  const Weights weights(w, shape, share, multiplier);

#pragma unroll 1
  for (u32 index = share.first; index < share.end; index += share.step) {
    const Run run(shape, index);
    Real sums[RUN * LANES] = {};
#pragma unroll 1
    for (int m = 0; m < multiplier; m++) {
      const Maps<const Element> maps(dy, shape.source, shape.channels * multiplier, run.image, share.channel * multiplier + m);
      const auto add_frame = [&](int q, int frame) {
        visit_taps(run.row + shape.padding.height, shape.row_stride, shape.dilation.height, shape.kernel.height,
                   shape.source.height, [&](int r, int row) {
#pragma unroll 1
          for (int s = 0; s < width; s += TAPS) {
            const int padded = run.column + shape.padding.width - s * DILATION - PHASE;
            if (RUN == 1 && padded % STRIDE) continue;
            const Window<HIGHEST - LOWEST + 1> window(maps, frame, row, padded / STRIDE + LOWEST);
#pragma unroll
            for (int t = 0; t < TAPS; t++) {
              if (s + t >= width) break;
              Real tap[LANES];
              weights.read(tap, m * shape.taps.value + (q * shape.kernel.height + r) * width + s + t);
#pragma unroll
              for (int i = 0; i < RUN * LANES; i++) {
                const int offset = PHASE + i / LANES - t * DILATION;
                if (offset % STRIDE == 0) sums[i] += window(offset / STRIDE - LOWEST, i % LANES) * tap[i % LANES];
              }
            }
          }
        });
      };
      if constexpr (VOLUME) {
        visit_taps(run.frame + shape.padding.frames, shape.frame_stride, shape.dilation.frames, shape.kernel.frames,
                   shape.source.frames, add_frame);
      } else {
        add_frame(0, 0);
      }
    }
    store_run(dx, sums, shape, run, share.channel);
  }
}
