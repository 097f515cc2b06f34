// The weight gradient of a depthwise convolution on CUDA cores. Per axis:
//
//   dw[c, t] = sum over n and o of  dy[n, c, o] * x[n, c / multiplier, o * stride + t * dilation - padding]
//
// Runs (see runs.cuh) lie in dy. A block owns TAP_FRAMES x TAP_ROWS x TAPS taps of its channels. Each thread sums
// them over its runs, then the block adds up its threads in a fixed order. With gridDim.y > 1 it writes its
// split to `splits`, for sum_splits.cu to add up.
// Compile-time settings: those of runs.cuh, TAP_FRAMES, TAP_ROWS, and RUN_VECTOR, the VECTOR of dy.

#include "runs.cuh"

constexpr int SUMS = TAP_FRAMES * TAP_ROWS * TAPS * LANES;
constexpr int IN_ROWS = TAP_ROWS + STACK - 1;

struct GroupedShape {
  Shape shape;
  Divisor frame_groups, row_groups, tap_groups;
};

extern "C" __global__ void __launch_bounds__(256, BLOCKS)
    direct_weight_gradient(const Element* __restrict__ x, const Element* __restrict__ dy, Weight* __restrict__ dw,
                           Real* __restrict__ splits, const GroupedShape grouped) {
  const Shape& shape = grouped.shape;
  int channel_group = blockIdx.x;
  const int first_tap = WHOLE_ROW ? 0 : grouped.tap_groups.split(channel_group) * TAPS;
  const int first_row = grouped.row_groups.split(channel_group) * TAP_ROWS;
  const int first_frame = VOLUME ? grouped.frame_groups.split(channel_group) * TAP_FRAMES : 0;
  const Split split(shape, channel_group);
  int in_channel = split.channel, in_channels = shape.channels;
  shape.multiplier.split(in_channel), shape.multiplier.split(in_channels);

  Real sums[SUMS] = {};
#pragma unroll 1
  for (u32 index = split.first; index < split.end; index += split.step) {
    const Run run(shape, index);
    const Maps<const Element> maps(x, shape.source, in_channels, run.image, in_channel);
    const Maps<const Element> of_dy(dy, shape.target, shape.channels, run.image, split.channel);
    Window<RUN, RUN_VECTOR, 0> gradients[STACK];
#pragma unroll
    for (int k = 0; k < STACK; k++)
      gradients[k] = {of_dy, run.frame, run.row + k, run.column, k == 0 || run.row + k < shape.target.height};
    const int column = run.column * STRIDE + first_tap * DILATION - shape.padding.width;
#pragma unroll
    for (int line = 0; line < TAP_FRAMES * IN_ROWS; line++) {
      const int q = first_frame + line / IN_ROWS, r = first_row + line % IN_ROWS;
      const int frame = run.frame * shape.frame_stride.value + q * shape.dilation.frames - shape.padding.frames;
      const int row = run.row * shape.row_stride.value + r * shape.dilation.height - shape.padding.height;
      const bool inside = within(row, shape.source.height) && (!VOLUME || within(frame, shape.source.frames));
      const Window<(RUN - 1) * STRIDE + (TAPS - 1) * DILATION + 1> window(maps, frame, row, column, inside);
#pragma unroll
      for (int step = 0; step < STACK * RUN; step++) {
        const int k = step / RUN, j = step % RUN, tap_row = line % IN_ROWS - k;
        if (!within(tap_row, TAP_ROWS)) continue;
#pragma unroll
        for (int i = 0; i < TAPS * LANES; i++) {
          sums[(line / IN_ROWS * TAP_ROWS + tap_row) * TAPS * LANES + i] +=
              gradients[k](j, i % LANES) * window(j * STRIDE + i / LANES * DILATION, i % LANES);
        }
      }
    }
  }

  const int across = CHANNELS_LAST ? shape.across.value : 1, lane = threadIdx.x % 32;
#pragma unroll 1
  for (int mask = 16; mask >= across; mask /= 2) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] += shuffle_xor(sums[i], mask);
  }
  Real* warp_sums = reinterpret_cast<Real*>(shared_memory());
  if (lane < across) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) warp_sums[(threadIdx.x / 32 * SUMS + i) * across + lane] = sums[i];
  }
  __syncthreads();

  for (int cell = threadIdx.x; cell < SUMS * across; cell += blockDim.x) {
    int i = cell;
    const int set = shape.across.split(i);
    const int channel = (channel_group * across + set) * LANES + i % LANES;
    const int s = first_tap + i / LANES % TAPS, line = i / LANES / TAPS;
    const int q = first_frame + line / TAP_ROWS, r = first_row + line % TAP_ROWS;
    if (channel >= shape.channels || q >= shape.kernel.frames || r >= shape.kernel.height || s >= shape.kernel.width)
      continue;
    Real sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) sum += warp_sums[warp * SUMS * across + cell];
    const i64 at = i64(channel) * shape.taps.value + (q * shape.kernel.height + r) * shape.kernel.width + s;
    if (splits) splits[i64(blockIdx.y) * shape.channels * shape.taps.value + at] = sum;
    else dw[at] = narrow<Weight>(sum);
  }
}
