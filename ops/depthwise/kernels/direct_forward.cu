// Depthwise convolution on CUDA cores. Per axis:
//
//   y[n, c, o] = bias[c] + sum over taps t of  x[n, c / multiplier, o * stride + t * dilation - padding] * w[c, t]
//
// With a mirrored kernel this is also the input gradient at stride 1.
// Runs (see runs.cuh) lie in y, and each kernel row reads one window of x.
// Compile-time settings: those of runs.cuh, and TAP_ROWS: 1, or the kernel's height to load all its rows at once.

#include "runs.cuh"

constexpr int AT_ONCE = TAP_ROWS + STACK - 1;  // rows of x

extern "C" __global__ void __launch_bounds__(256, BLOCKS)
    direct_forward(const Element* __restrict__ x, const Weight* __restrict__ w, const Weight* __restrict__ bias,
                   Element* __restrict__ y, const Shape shape) {
  const Split split(shape, blockIdx.x);
  const Weights weights(w, shape, split, 1);
  int in_channel = split.channel, in_channels = shape.channels;
  shape.multiplier.split(in_channel), shape.multiplier.split(in_channels);

#pragma unroll 1
  for (u32 index = split.first; index < split.end; index += split.step) {
    const Run run(shape, index);
    const Maps<const Element> maps(x, shape.source, in_channels, run.image, in_channel);
    const int frame = run.frame * shape.frame_stride.value - shape.padding.frames;
    const int row = run.row * shape.row_stride.value - shape.padding.height;
    const int column = run.column * STRIDE - shape.padding.width;
    const TapRange frames = VOLUME ? TapRange(frame, shape.dilation.frames, shape.kernel.frames, shape.source.frames)
                                   : TapRange(0, 1, 1, 1);
    const TapRange rows(row, shape.dilation.height, shape.kernel.height + STACK - 1, shape.source.height);
    const int width = WHOLE_ROW ? TAPS : shape.kernel.width;

    EarlierRows earlier;
    Real sums[STACK][RUN * LANES];
#pragma unroll
    for (int i = 0; i < STACK * RUN * LANES; i++)
      sums[i / (RUN * LANES)][i % (RUN * LANES)] = bias ? widen(as_element(bias[split.channel + i % LANES])) : 0;
#pragma unroll 1
    for (int q = frames.first; q < frames.end; q++) {
#pragma unroll 1
      for (int first = AT_ONCE > 1 ? 0 : rows.first; first < (AT_ONCE > 1 ? 1 : rows.end); first++) {
#pragma unroll 1
        for (int s = 0; s < width; s += TAPS) {
#pragma unroll
          for (int r = first; r < first + AT_ONCE; r++) {
            const Window<(RUN - 1) * STRIDE + (TAPS - 1) * DILATION + 1> window(
                maps, frame + q * shape.dilation.frames, row + r * shape.dilation.height, column + s * DILATION,
                AT_ONCE == 1 || (r >= rows.first && r < rows.end));
#pragma unroll
            for (int step = 0; step < STACK * TAPS; step++) {
              const int j = step / TAPS, t = step % TAPS;
              if (s + t >= width) break;  // never in a stack, which takes whole rows
              if (STACK > 1 && !within(r - j, TAP_ROWS)) continue;
              Real tap[LANES];
              weights.read(tap, (q * shape.kernel.height + r - j) * width + s + t);
#pragma unroll
              for (int i = 0; i < RUN * LANES; i++)
                sums[j][i] += window(i / LANES * STRIDE + t * DILATION, i % LANES) * tap[i % LANES];
            }
          }
        }
        earlier.take(sums[0]);
      }
    }
    earlier.add_to(sums[0]);
#pragma unroll
    for (int j = 0; j < STACK; j++) {
      if (j == 0 || run.row + j < shape.target.height) store_run(y, sums[j], shape, run, split.channel, j);
    }
  }
}
