// The weight gradient of a depthwise convolution at stride 1, on tensor cores:
//
//   G(c, q, r)[j, i] = sum over images, frames and rows (n, f, o) of  dy[n, c, f, o, j] * x[n, c, f + q - pad, o + r - pad, i]
//   dw[c, q, r, s]   = the sum of G(c, q, r) along its diagonal i - j = s - pad
//
// Tiles of G on one diagonal share an accumulator. The K side of the MMA is an item (see patch.cuh).
//
// A block owns a few channels and every gridDim.y-th patch. A warp takes one task at a time: TAP_ROWS kernel
// rows of one channel, over one slice of the items. Each task has its own totals, so there are no atomics.
// With gridDim.y > 1 a block writes its share to `shares`, for sum_shares.cu to add up.
//
// Shared memory: zeros, totals, a scratch band per warp, one or two patches of x and dy.
// Compile-time settings: those of patch.cuh, and TAP_ROWS.

#include "staging.cuh"

using OutLayout = Layout<TILES, Operand>;

constexpr int PAIRS = (TILES + 1) / 2;  // of dy's tiles: the M side
constexpr int DIAGONALS = BAND_TILES + 1;
constexpr int SCRATCH_PITCH = (DIAGONALS | 1) * 8;  // zeros follow each row; an odd count of tiles avoids bank conflicts
constexpr int SCRATCH_FLOATS = 8 * SCRATCH_PITCH + 8;

using Band = float[DIAGONALS][4];
using InRow = u32[2 * IN_TILES];
using OutRow = u32[4 * PAIRS];

struct Shape {
  Patching patching;
  Divisor row_groups, kernel_frames, slices;
  int total_bytes;
};

__device__ __forceinline__ void clear(Band (&bands)[TAP_ROWS]) {
#pragma unroll
  for (int i = 0; i < TAP_ROWS * DIAGONALS * 4; i++) bands[i / (DIAGONALS * 4)][i / 4 % DIAGONALS][i % 4] = 0;
}

__device__ __forceinline__ void read_gradient_row(OutRow& to, const char* row) {
#pragma unroll
  for (int pair = 0; pair < TILES / 2; pair++) load_matrices<4, true>(to + 4 * pair, row + 32 * pair + 2 * (threadIdx.x & 8));
  if constexpr (TILES % 2) {
    u32* last = to + 4 * (PAIRS - 1);
    load_matrices<4, true>(last, row + 32 * (PAIRS - 1));
    last[1] = last[3] = 0;
  }
}

__device__ __forceinline__ void multiply_rows(Band& band, const OutRow& dy, const InRow& x) {
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32* a = dy + 4 * pair;
#pragma unroll
    for (int d = 0; d < DIAGONALS; d++) {
      const int tile = 2 * pair + d - LEFT + HALO_LEFT;
      const bool needed = d < BAND_TILES || 2 * pair + 1 < TILES;  // the last diagonal serves only a pair's second tile
      if (needed && tile >= 0 && tile < IN_TILES) mma_k16<Operand>(band[d], a[0], a[1], a[2], a[3], x[2 * tile], x[2 * tile + 1]);
    }
  }
}

// Every row of x that is loaded meets up to TAP_ROWS rows of dy.
__device__ __forceinline__ void multiply_item(Band (&bands)[TAP_ROWS], const RowReader& reader, const char* gradient, int first_row) {
  OutRow dy[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS + TAP_ROWS - 1; row++) {
    InRow x;
    if (row < ROWS) read_gradient_row(dy[row], gradient + row * OutLayout::ROW_BYTES);
    reader.read<true>(x, first_row + row);
#pragma unroll
    for (int r = TAP_ROWS - 1; r >= 0; r--) {
      if (row - r >= 0 && row - r < ROWS) multiply_rows(bands[r], dy[row - r], x);
    }
  }
}

// Folds the band's lower eight rows onto its upper eight, then lets each lane add up one diagonal.
__device__ __forceinline__ void add_diagonals(float* totals, const Band& band, float* scratch, const Patching& p) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int d = 0; d < BAND_TILES; d++) {
    store(scratch + lane / 4 * SCRATCH_PITCH + 8 * d + lane % 4 * 2,
          Vector<f32, 2>{band[d][0] + band[d + 1][2], band[d][1] + band[d + 1][3]});
  }
  __syncwarp();
  const int centre = p.padding.width - 8 * LEFT;
#pragma unroll 1
  for (int s = max(0, centre - 7) + lane; s < min(p.kernel.width, centre + 8 * BAND_TILES); s += 32) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 8; j++) sum += scratch[j * (SCRATCH_PITCH + 1) + s - centre];
    totals[s] += sum;
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
banded_weight_gradient(const Element* __restrict__ x, const Element* __restrict__ dy, Element* __restrict__ dw,
                       float* __restrict__ shares, const Shape shape) {
  const Patching& p = shape.patching;
  const int lane = threadIdx.x % 32, warp = warp_index(), warps = blockDim.x / 32;
  const int turns = block_turns(p), channels = own_channels(p), units = out_units(p);
  const int taps = p.kernel.frames * p.kernel.height * p.kernel.width;
  const int tasks = channels * p.kernel.frames * shape.row_groups.value * shape.slices.value;
  float* totals = reinterpret_cast<float*>(shared_memory() + ZERO_BYTES);
  float* scratch = totals + shape.total_bytes / 4 + warp * SCRATCH_FLOATS + 8;
  const int buffers = ZERO_BYTES + shape.total_bytes + (warps * SCRATCH_FLOATS + 8) * 4;
  const int input_bytes = p.block_channels * PARTS * p.in.plane_bytes;
  const int buffer_bytes = input_bytes + p.block_channels * PARTS * p.out.plane_bytes;
  clear_shared(0, buffers);

  Band bands[TAP_ROWS] = {};
#pragma unroll 1
  for (int next = 0; next < turns + p.lookahead; next++) {
    if (next < turns) {
      const Patch patch(p, next);
      char* buffer = shared_memory() + buffers + (next & p.lookahead) * buffer_bytes;
      stage<InLayout>(buffer, x, p, p.in, patch.in);
      stage<OutLayout>(buffer + input_bytes, dy, p, p.out, patch.out);
    }
    commit_copies();
    const int turn = next - p.lookahead;
    if (turn < 0) continue;
    await_patch(p);

    const Patch patch(p, turn);
    const int buffer = buffers + (turn & p.lookahead) * buffer_bytes;
    // A warp with one task can keep its sums in registers, but tensor cores lose accuracy over a long sum.
    const bool keep_sums = !CHANNELS_LAST && PARTS == 1 && tasks <= warps && turn + 1 < turns && turn % 16 < 15;
    if constexpr (CHANNELS_LAST || PARTS > 1) clear(bands);  // frees their registers for staging
#pragma unroll 1
    for (int task = warp; task < tasks; task += warps) {
      int channel = task;
      const int first_row = shape.row_groups.split(channel) * TAP_ROWS;
      const int q = VOLUME ? shape.kernel_frames.split(channel) : 0;
      const int slice = shape.slices.split(channel);
#pragma unroll 1
      for (int product = 0; product < PRODUCTS; product++) {
        const int x_plane = buffer + (channel * PARTS + first_part(product)) * p.in.plane_bytes;
        const int dy_plane = buffer + input_bytes + (channel * PARTS + second_part(product)) * p.out.plane_bytes;
#pragma unroll 1
        for (int item = slice; 16 * item < units; item += shape.slices.value) {
          const Reach reach(p, patch, item);
          if (first_row >= reach.end_row || first_row + TAP_ROWS <= reach.first_row) continue;
          if (q < reach.first_frame || q >= reach.end_frame) continue;
          const int dy_unit = 16 * item + lane / 16 * 8 + lane % 8;
          const int dy_at = dy_plane + dy_unit * OutLayout::UNIT_BYTES;
          multiply_item(bands, RowReader(p, patch, Unit(p, 16 * item + lane % 16), x_plane, q),
                        shared_memory() + (dy_unit < units ? dy_at : dy_at & 0x70), first_row);
        }
      }
      if (keep_sums) continue;
      float* own = totals + (slice * channels + channel) * taps + (q * p.kernel.height + first_row) * p.kernel.width;
#pragma unroll
      for (int r = 0; r < TAP_ROWS; r++) {
        if (first_row + r < p.kernel.height) add_diagonals(own + r * p.kernel.width, bands[r], scratch, p);
      }
      clear(bands);
    }
    __syncthreads();
  }

  const i64 first = i64(first_channel(p)) * taps;
  for (int tap = threadIdx.x; tap < channels * taps; tap += blockDim.x) {
    float sum = 0;
    for (int slice = 0; slice < shape.slices.value; slice++) sum += totals[slice * channels * taps + tap];
    if (shares) shares[i64(blockIdx.y) * p.channels * taps + first + tap] = sum;
    else dw[first + tap] = narrow<Element>(sum);
  }
}
