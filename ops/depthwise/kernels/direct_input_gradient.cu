// The input gradient of a depthwise convolution on CUDA cores. Per axis:
//
//   dx[n, c, i] = sum over m < multiplier and taps t of  dy[n, c * multiplier + m, o] * w[c * multiplier + m, t]
//
// wherever o = (i + padding - t * dilation) / stride is whole. Runs (see runs.cuh) lie in dx. They start on
// multiples of STRIDE, so the compiler knows which taps each column meets; with long strides a run is one column.
// Compile-time settings: those of runs.cuh, and PHASE, which is padding % STRIDE, or 0 for runs of one column.

#include "runs.cuh"

// The window of dy, relative to the column that the run's first column meets through the first tap.
constexpr int LOWEST = 1 - ((TAPS - 1) * DILATION - PHASE + STRIDE) / STRIDE;
constexpr int HIGHEST = (PHASE + RUN - 1) / STRIDE;

// The taps of one axis that reach position `padded` of the padded input: every `period.taps`-th from `tap` on, at
// output positions falling from `position`. Rows of unlike parity thus take the same steps.
struct Meeting {
  int tap, position;

  __device__ __forceinline__ Meeting(int padded, const Divisor& stride, int dilation, int taps, int size) {
    if (dilation == 1) {
      position = padded;
      tap = stride.split(position);
      const int beyond = max(0, position - size + 1);
      tap += beyond * stride.value, position -= beyond;
      return;
    }
#pragma unroll 1
    for (tap = 0, position = -1; tap < taps; tap++) {
      position = padded - tap * dilation;
      if (position < 0 || (stride.split(position) == 0 && position < size)) break;
    }
  }
};

struct Period {
  int taps, positions;
};

struct PeriodicShape {
  Shape shape;
  Period frames, rows;
};

// The bias is that of a transposed convolution.
extern "C" __global__ void __launch_bounds__(256)
    direct_input_gradient(const Element* __restrict__ dy, const Weight* __restrict__ w,
                          const Weight* __restrict__ bias, Element* __restrict__ dx, const PeriodicShape periodic) {
  const Shape& shape = periodic.shape;
  const int multiplier = shape.multiplier.value, width = WHOLE_ROW ? TAPS : shape.kernel.width;
  const Split split(shape, blockIdx.x);
  const Weights weights(w, shape, split, multiplier);

#pragma unroll 1
  for (u32 index = split.first; index < split.end; index += split.step) {
    const Run run(shape, index);
    const Meeting rows(run.row + shape.padding.height, shape.row_stride, shape.dilation.height, shape.kernel.height,
                       shape.source.height);
    const Meeting frames(run.frame + shape.padding.frames, shape.frame_stride, shape.dilation.frames,
                         shape.kernel.frames, shape.source.frames);
    EarlierRows earlier;
    Real sums[RUN * LANES];
#pragma unroll
    for (int i = 0; i < RUN * LANES; i++) sums[i] = bias ? widen(as_element(bias[split.channel + i % LANES])) : 0;
#pragma unroll 1
    for (int m = 0; m < multiplier; m++) {
      const Maps<const Element> maps(dy, shape.source, shape.channels * multiplier, run.image,
                                     split.channel * multiplier + m);
#pragma unroll 1
      for (int q = VOLUME ? frames.tap : 0, frame = VOLUME ? frames.position : 0; q < shape.kernel.frames && frame >= 0;
           q += periodic.frames.taps, frame -= periodic.frames.positions) {
#pragma unroll 1
        for (int r = rows.tap, row = rows.position; r < shape.kernel.height && row >= 0;
             r += periodic.rows.taps, row -= periodic.rows.positions) {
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
          earlier.take(sums);
        }
        if (!VOLUME) break;
      }
    }
    earlier.add_to(sums);
    store_run(dx, sums, shape, run, split.channel);
  }
}
