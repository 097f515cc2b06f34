// The weight gradient of a depthwise convolution at stride 1, on tensor cores:
//
//   G(c, q, r)[j, i] = sum over images, frames and rows (n, f, o) of  dy[n, c, f, o, j] * x[n, c, f + q - pad, o + r -
//   pad, i] dw[c, q, r, s]   = the sum of G(c, q, r) along its diagonal i - j = s - pad
//
// Tiles of G on one diagonal share an accumulator. The K side of the MMA is an item (see patch.cuh), and the
// M side is a pair of dy's rows, so the two halves of an accumulator belong to neighbouring kernel rows.
//
// A block walks over patches. A warp takes one task at a time: SHIFTS shifts
// of one channel, over one slice of the items. Each task has its own totals, so there are no atomics.
// With gridDim.y > 1 a block writes its split to `splits`, for sum_splits.cu to add up.
//
// Shared memory: zeros, totals, a scratch band per warp, one or two patches of x and dy.
// Compile-time settings: those of patch.cuh, and SHIFTS.

#include "staging.cuh"

using OutLayout = Layout<TILES, Operand>;

constexpr int SCRATCH_PITCH = (BAND_TILES + 1 | 1) * 8;  // zeros follow each row; an odd count avoids bank conflicts
constexpr int SCRATCH_FLOATS = 8 * SCRATCH_PITCH + 8;

constexpr int X_ROWS = ROWS + SHIFTS - 2;  // that an item meets in one task

using Bands = float[SHIFTS][BAND_TILES][4];

struct Shape {
  Patching patching;
  Divisor shift_groups, slices, kernel_frames, kernel_height, kernel_width;  // as it is stored
  int total_bytes;
};

__device__ __forceinline__ void clear(Bands& bands) {
#pragma unroll
  for (int i = 0; i < SHIFTS * BAND_TILES * 4; i++) bands[i / (BAND_TILES * 4)][i / 4 % BAND_TILES][i % 4] = 0;
}

// Every row of x that is loaded meets all the pairs of dy's rows that the task's shifts bring to it.
__device__ __forceinline__ void multiply_item(Bands& bands, const InputFrame& frame, const int (&row_bytes)[X_ROWS],
                                              const char* gradient) {
  u32 dy[ROW_PAIRS][TILES][4];
#pragma unroll
  for (int row = 0; row < X_ROWS; row++) {
    if (row < ROWS && row % 2 == 0) {
#pragma unroll
      for (int out = 0; out < TILES; out++)
        load_matrices<4, true>(dy[row / 2][out], gradient + row * OutLayout::ROW_BYTES + 16 * out);
    }
    u32 x[2 * IN_TILES];
    const char* source = frame.row(frame.unit_offset + row_bytes[row]);
#pragma unroll
    for (int in = 0; in + 1 < IN_TILES; in += 2)
      load_matrices<4, true>(x + 2 * in, source + 16 * in + (threadIdx.x & 16));
    if constexpr (IN_TILES % 2) load_matrices<2, true>(x + 2 * IN_TILES - 2, source + 16 * (IN_TILES - 1));
#pragma unroll
    for (int out = 0; out < TILES; out++) {
#pragma unroll
      for (int i = 0; i < ROW_PAIRS * BAND_TILES; i++) {
        const int m = i / BAND_TILES, b = i % BAND_TILES, in = in_tile(out, b);
        if (!within(row - 2 * m, SHIFTS) || !within(in, IN_TILES)) continue;
        const u32* a = dy[m][out];
        mma_k16<Operand>(bands[row - 2 * m][b], a[0], a[1], a[2], a[3], x[2 * in], x[2 * in + 1]);
      }
    }
  }
}

// Adds one slice of the items whose rows of x are not all padding. They need not start on a multiple of 16 units.
__device__ __forceinline__ void multiply_planes(Bands& bands, const Shape& shape, const Patch& patch, int x_plane,
                                                int dy_plane, int q, int first_shift, int slice) {
  const Patching& p = shape.patching;
  const int lane = threadIdx.x % 32, units = out_units(p);
  int begin, end;
  if constexpr (VOLUME) {
    const int frame = patch.out.frame + q - p.padding.frames, frame_units = p.out.strips.value * p.images.value;
    begin = -frame * frame_units, end = min(p.out.frames.value, p.in.size.frames - frame) * frame_units;
  } else {
    begin = -RowOffset(p, patch, first_shift + X_ROWS - 1).strips * p.images.value;
    end = min(p.out.strips.value, p.in.strips.value - RowOffset(p, patch, first_shift).strips) * p.images.value;
  }
  int row_bytes[X_ROWS];
#pragma unroll
  for (int row = 0; row < X_ROWS; row++) row_bytes[row] = RowOffset(p, patch, first_shift + row).bytes;
  const int dy_lane = lane / 16 * 8 + lane % 8;
  dy_plane += lane / 8 % 2 * OutLayout::ROW_BYTES;
#pragma unroll 1
  for (int unit = max(0, begin) + 16 * slice; unit < end; unit += 16 * shape.slices.value) {
    const int dy_at = dy_plane + (unit + dy_lane) * OutLayout::UNIT_BYTES;
    multiply_item(bands, InputFrame(p, patch, x_plane, unit + lane % 16, q), row_bytes,
                  shared_memory() + (unit + dy_lane < units ? dy_at : dy_at & 0x70));
  }
}

// Adds to the task's totals of kernel rows first_shift - 1 to first_shift + SHIFTS - 1. Each row's band passes
// through scratch memory, where a lane adds up one diagonal.
__device__ __forceinline__ void add_diagonals(float* totals, const Bands& bands, float* scratch, const Patching& p,
                                              int first_shift) {
  const int lane = threadIdx.x % 32, first_diagonal = p.padding.width - 8 * LEFT;
  const int tap = max(0, first_diagonal - 7) + lane,
            taps_left = min(p.kernel.width, first_diagonal + 8 * BAND_TILES) - tap;
  const float* diagonal = scratch + tap - first_diagonal;
  float* cells = scratch + lane / 4 * SCRATCH_PITCH + lane % 4 * 2;
  totals += tap;
#pragma unroll
  for (int i = 0; i <= SHIFTS; i++, totals += p.kernel.width) {
    if (!within(first_shift + i - 1, p.kernel.height)) continue;
#pragma unroll
    for (int b = 0; b < BAND_TILES; b++) {
      Vector<f32, 2> pair;
#pragma unroll
      for (int e = 0; e < 2; e++) {
        pair.at[e] = i == 0        ? bands[0][b][2 + e]
                     : i == SHIFTS ? bands[SHIFTS - 1][b][e]
                                   : bands[i - 1][b][e] + bands[i][b][2 + e];
      }
      store(cells + 8 * b, pair);
    }
    __syncwarp();
#pragma unroll
    for (int s = 0; s < 8 * BAND_TILES + 7; s += 32) {
      if (s >= taps_left) break;
      float sum = totals[s];
#pragma unroll
      for (int j = 0; j < 8; j++) sum += diagonal[j * (SCRATCH_PITCH + 1) + s];
      totals[s] = sum;
    }
    __syncwarp();
  }
}

// A tap's total lies in one task of each slice, or in two where their kernel rows overlap.
__device__ __forceinline__ void store_totals(Weight* dw, float* splits, const float* totals, const Shape& shape,
                                             const Origin& origin, int split) {
  const Patching& p = shape.patching;
  const int width = p.kernel.width, taps = p.kernel.frames * stored_height(p) * stored_width(p);
  const int first = origin.channel * taps;
  const int frame_floats = shape.shift_groups.value * (SHIFTS + 1) * width;
  const int slice_floats = origin.channels * p.kernel.frames * frame_floats;
#pragma unroll 2
  for (int tap = threadIdx.x; tap < origin.channels * taps; tap += blockDim.x) {
    int frame = tap;
    const int column = shape.kernel_width.split(frame) * COLUMN_DILATION;
    const u32 row = shape.kernel_height.split(frame) * ROW_DILATION;
    const float* total = totals + frame * frame_floats + (row + row / SHIFTS + 1) * width + column;
    float sum = 0;
#pragma unroll 1
    for (int slice = 0; slice < shape.slices.value; slice++, total += slice_floats) {
      sum += row % SHIFTS == SHIFTS - 1 ? total[0] + total[width] : total[0];
    }
    if (splits) splits[i64(split) * p.channels * taps + first + tap] = sum;
    else dw[first + tap] = narrow<Weight>(sum);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    banded_weight_gradient(const Element* __restrict__ x, const Element* __restrict__ dy, Weight* __restrict__ dw,
                           float* __restrict__ splits, const Shape shape) {
  const Patching& p = shape.patching;
  const int warp = warp_index(), warps = blockDim.x / 32;
  float* totals = reinterpret_cast<float*>(shared_memory() + ZERO_BYTES);
  float* scratch = totals + shape.total_bytes / 4 + warp * SCRATCH_FLOATS + 8;
  const int buffers = ZERO_BYTES + shape.total_bytes + (warps * SCRATCH_FLOATS + 8) * 4;
  const int input_bytes = p.block_channels * PARTS * p.in.plane_bytes;
  const int buffer_bytes = input_bytes + p.block_channels * PARTS * p.out.plane_bytes;
  clear_shared(0, ZERO_BYTES);
  clear_shared(ZERO_BYTES + shape.total_bytes, buffers - ZERO_BYTES - shape.total_bytes);

  const auto load_patch = [&](int buffer, const Patch& patch) {
    char* planes = shared_memory() + buffers + buffer * buffer_bytes;
    stage<InLayout>(planes, x, p, p.in, patch.in);
    stage<OutLayout>(planes + input_bytes, dy, p, p.out, patch.out);
  };
  const auto clear_totals = [&](const Patch&) { clear_shared(ZERO_BYTES, shape.total_bytes); };
  const auto foresee = [&](const Patch& patch) {
    prefetch_channels_last<InLayout>(x, p, p.in, patch.in);
    prefetch_channels_last<OutLayout>(dy, p, p.out, patch.out);
  };
  Bands bands = {};
  int turns = 0;
  walk(p, load_patch, clear_totals, foresee, [&](int buffer, const Patch& patch, const Turn& turn) {
    const int channels = patch.out.channels, planes = buffers + buffer * buffer_bytes;
    const int tasks = channels * p.kernel.frames * shape.shift_groups.value * shape.slices.value;
    // A warp with one task can keep its sums in registers, but tensor cores lose accuracy over a long sum.
    const bool keep_sums = COPIES_DIRECTLY && tasks <= warps && !turn.closes_split(p) && ++turns % 16;
    if constexpr (!COPIES_DIRECTLY) clear(bands);  // frees their registers for staging
#pragma unroll 1
    for (int task = warp; task < tasks; task += warps) {
      int channel = task;
      // The outer shifts meet the most padding. They go to the first warps, which stage the most.
      int turned = shape.shift_groups.split(channel) + shape.shift_groups.value * 3 / 4;
      const int first_shift = shape.shift_groups.split(turned) * SHIFTS;
      const int q = VOLUME ? shape.kernel_frames.split(channel) : 0;
      const int slice = shape.slices.split(channel);
#pragma unroll 1
      for (int product = 0; product < PRODUCTS; product++) {
        const int x_plane = planes + (channel * PARTS + first_part(product)) * p.in.plane_bytes;
        const int dy_plane = planes + input_bytes + (channel * PARTS + second_part(product)) * p.out.plane_bytes;
        multiply_planes(bands, shape, patch, x_plane, dy_plane, q, first_shift, slice);
      }
      if (keep_sums) continue;
      const int frame = (slice * channels + channel) * p.kernel.frames + q;
      const int group = frame * shape.shift_groups.value + first_shift / SHIFTS;
      add_diagonals(totals + group * (SHIFTS + 1) * p.kernel.width, bands, scratch, p, first_shift);
      clear(bands);
    }
    if (!COPIES_DIRECTLY || !p.lookahead || turn.closes_split(p)) __syncthreads();
    if (turn.closes_split(p)) {
      store_totals(dw, splits, totals, shape, patch.out, turn.split);
      __syncthreads();
    }
  });
}
