// What the banded kernels share. They run on tensor cores, in fp16 and bf16.
//
// The horizontal filters of a run of 8 pixels form a banded matrix, band[k][x] = horizontal[k - x][x]. The input rows
// that the run reaches, times that matrix, give each row of each pixel's window under that pixel's filter.
//
// A block owns a strip of 8 columns per warp, and walks down it two rows at a step. A warp owns one run in both rows,
// which share the input's fragments. In shared memory, a ring holds the input rows that a step reaches, and a sheet one
// filter of a step's pixels, as [tap][row][column]. Copies run STAGES - 1 steps ahead.
// In a fragment, g is lane / 4 and t is lane % 4.
// Compile-time settings: those of operands.cuh, WARPS, BLOCKS (that should fit a multiprocessor), and
// INPUT_VECTOR and FILTER_VECTOR (how many elements move at once).
#pragma once

#include "operands.cuh"

constexpr int THREADS = 32 * WARPS, STRIP = 8 * WARPS;
constexpr int STAGES = 2;
// The windows of a warp's pixels, in tiles of 16x16.
constexpr int TILES_DOWN = (V_TAPS + 1 + 15) / 16, TILES_ACROSS = (H_TAPS + 7 + 15) / 16;
// Both pitches are odd multiples of 16 bytes, which spreads a matrix's rows over all banks.
constexpr int RING_PITCH = STRIP - 8 + 16 * TILES_ACROSS, SHEET_PITCH = 2 * STRIP + 8;
constexpr int RING_ROWS = (V_TAPS - 1 + 2 * STAGES + 7) / 8 * 8;
constexpr int RING_CHANNEL = RING_ROWS * RING_PITCH;

// Shared memory holds 8 zeros, the ring, and then the sheets.
__device__ __forceinline__ Element* zeros() { return reinterpret_cast<Element*>(shared_memory()); }
__device__ __forceinline__ Element* ring() { return zeros() + 8; }
__device__ __forceinline__ Element* sheets() { return ring() + CHANNELS * RING_CHANNEL; }

template <int VECTOR>
__device__ __forceinline__ void copy_in(Element* target, const Element* source, bool inside) {
  if constexpr (VECTOR > 1) start_copy<2 * VECTOR>(target, source, inside);
  else *target = inside ? *source : Element{};
}

// Which pixels a block owns, and how it moves their data. Rows are counted from the tile's top.
struct Strip {
  const Shape& shape;
  const Tile tile;
  const int steps;

  __device__ __forceinline__ Strip(const Shape& shape)
      : shape(shape), tile(shape, STRIP), steps((min(shape.tile_height, shape.height - tile.top) + 1) / 2) {
    if (threadIdx.x < 8) zeros()[threadIdx.x] = Element{};
  }

  // The input rows that `step` is the first to reach. Past the input's edges they are zeros.
  __device__ __forceinline__ void fetch_input(const Element* input, int step) const {
    const int first = step ? 2 * step + V_TAPS - 1 : 0, count = step ? 2 : V_TAPS + 1;
    constexpr int PIECES = RING_PITCH / INPUT_VECTOR;
#pragma unroll 1
    for (u32 index = threadIdx.x; index < count * PIECES; index += THREADS) {
      const u32 column = index % PIECES * INPUT_VECTOR, row = first + index / PIECES;
      const int y = tile.top + row, x = tile.left + column;
      const bool inside = y < shape.height + V_TAPS - 1 && x < shape.width + H_TAPS - 1;
      const Element* source = input + shape.input.at(tile.sample, tile.group * CHANNELS, y, x);
      Element* target = ring() + row % RING_ROWS * RING_PITCH + column;
#pragma unroll
      for (int c = 0; c < CHANNELS; c++, source += shape.input.plane)
        copy_in<INPUT_VECTOR>(target + c * RING_CHANNEL, source, inside && tile.has_channel(shape, c));
    }
  }

  // `for_each_piece` for channels-last filters, where neighbouring lanes should take neighbouring taps.
  template <int TAPS, class Pointer, class Move>
  __device__ __forceinline__ void for_each_tap(Element* sheet, Pointer filter, const Strides& strides, int step,
                                               Move move) const {
    const int first = threadIdx.x % 8;
#pragma unroll
    for (int turn = 0; turn < 4; turn++) {
      const int place = threadIdx.x / 8 + turn * THREADS / 8;
      const int y = tile.top + 2 * step + place / STRIP, x = tile.left + place % STRIP;
      const Pointer pixel = filter + strides.at(tile.sample, 0, y, x);
#pragma unroll
      for (int skipped = 0; skipped < TAPS; skipped += 8) {
        // Spare lanes repeat the last tap: a branch would make the next loads wait for these.
        const int tap = min(first + skipped, TAPS - 1);
        move(sheet + tap * SHEET_PITCH + place, pixel + tap, y < shape.height && x < shape.width);
      }
    }
  }

  // Calls `move(place in a sheet, place in the filter, inside)` for this thread's pieces of a step's filters.
  template <int TAPS, class Pointer, class Move>
  __device__ __forceinline__ void for_each_piece(Element* sheet, Pointer filter, const Strides& strides, int step,
                                                 Move move) const {
    if (FILTER_VECTOR == 1 && strides.plane == 1) return for_each_tap<TAPS>(sheet, filter, strides, step, move);
    constexpr int PIECES = 2 * STRIP / FILTER_VECTOR, AT_ONCE = THREADS / PIECES;
    const int first = threadIdx.x / PIECES, place = threadIdx.x % PIECES * FILTER_VECTOR;
    const int y = tile.top + 2 * step + place / STRIP, x = tile.left + place % STRIP;
    if (y >= shape.height || x >= shape.width) return;
    Pointer piece = filter + strides.at(tile.sample, first, y, x);
#pragma unroll
    for (int tap = 0; tap < TAPS; tap += AT_ONCE, piece += AT_ONCE * strides.plane)
      if (tap + AT_ONCE <= TAPS || first + tap < TAPS) move(sheet + (first + tap) * SHEET_PITCH + place, piece, true);
  }

  // Pixels past the edges may get nothing. Each pixel has its own column of every product, so they harm no other.
  template <int TAPS>
  __device__ __forceinline__ void fetch_filter(Element* sheet, const Element* filter, const Strides& strides,
                                               int step) const {
    for_each_piece<TAPS>(sheet, filter, strides, step, [](Element* target, const Element* source, bool inside) {
      copy_in<FILTER_VECTOR>(target, source, inside);
    });
  }

  template <int TAPS>
  __device__ __forceinline__ void write_filter(Element* sheet, Element* filter, const Strides& strides,
                                               int step) const {
    for_each_piece<TAPS>(sheet, filter, strides, step, [](const Element* source, Element* target, bool inside) {
      if (inside) store(target, load<Bits<Element, FILTER_VECTOR>>(source));
    });
  }

  // Calls `work(step)` for each step, once what `fetch(step)` asked for has arrived.
  template <class Fetch, class Work>
  __device__ __forceinline__ void walk_down(Fetch fetch, Work work) const {
#pragma unroll 1
    for (int step = 1 - STAGES; step < steps; step++) {
      await_copies<STAGES - 2>();
      __syncthreads();
      if (step + STAGES - 1 < steps) fetch(step + STAGES - 1);
      commit_copies();
      if (step >= 0) work(step);
    }
  }

  // Lane (g, t) moves the output of channel g % 4, in row g / 4 of a step, at pixels 2t and 2t + 1 of its run.
  // Calls `move(0 or 1, place in the output)` for those that exist.
  template <class Move>
  __device__ __forceinline__ void for_each_output(int step, Move move) const {
    const int lane = threadIdx.x % 32, c = lane / 4 % 4;
    const int y = tile.top + 2 * step + lane / 16, x = tile.left + threadIdx.x / 32 * 8 + lane % 4 * 2;
    if (c >= CHANNELS || !tile.has_channel(shape, c) || y >= shape.height) return;
    const i64 place = shape.output.at(tile.sample, tile.channel(shape, c), y, x);
    if (x < shape.width) move(0, place);
    if (x + 1 < shape.width) move(1, place + shape.output.column);
  }
};

// The windows of a warp's pixels at one step, as left operands: their rows by their columns, or TRANSPOSED.
template <bool TRANSPOSED>
struct Windows {
  const Element* rows[TILES_DOWN];

  __device__ __forceinline__ Windows(int step) {
    const int lane = threadIdx.x % 32, top = u32(2 * step) % RING_ROWS;
    const int row = TRANSPOSED ? lane % 8 + lane / 16 * 8 : lane % 16, half = TRANSPOSED ? lane / 8 % 2 : lane / 16;
#pragma unroll
    for (int down = 0; down < TILES_DOWN; down++) {
      // The last row stands in for those below it, which may be on their way.
      const int slot = top + min(16 * down + row, V_TAPS);
      rows[down] = ring() + (slot < RING_ROWS ? slot : slot - RING_ROWS) * RING_PITCH + (threadIdx.x / 32 + half) * 8;
    }
  }

  // For each row of the step, the sum over `inner` of tile (outer, inner) of channel c times filters[inner][row].
  template <int INNER>
  __device__ __forceinline__ void multiply(float (&sums)[2][4], int c, int outer,
                                           const u32 (&filters)[INNER][4]) const {
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i / 4][i % 4] = 0;
#pragma unroll
    for (int inner = 0; inner < INNER; inner++) {
      u32 a[4];
      load_matrices<4, TRANSPOSED>(
          a, rows[TRANSPOSED ? inner : outer] + c * RING_CHANNEL + 16 * (TRANSPOSED ? outer : inner));
#pragma unroll
      for (int row = 0; row < 2; row++)
        mma_k16<Element>(sums[row], a[0], a[1], a[2], a[3], filters[inner][2 * row], filters[inner][2 * row + 1]);
    }
  }
};

// The banded matrices of both rows as right operands, two registers for each row and tile.
__device__ __forceinline__ void load_bands(u32 (&bands)[TILES_ACROSS][4], const Element* sheet) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first = 2 * t - g;
  const Element* own = sheet + first * SHEET_PITCH + threadIdx.x / 32 * 8 + g;
  const auto tap = [&](int row, int k) -> u32 {
    const bool inside = (k >= 7 && k + 6 < H_TAPS) || within(first + k, H_TAPS);
    return inside ? own[k * SHEET_PITCH + row * STRIP].bits : 0;
  };
#pragma unroll
  for (int i = 0; i < 4 * TILES_ACROSS; i++) {
    const int row = i % 4 / 2, k = i / 4 * 16 + i % 2 * 8;
    bands[i / 4][i % 4] = __byte_perm(tap(row, k), tap(row, k + 1), 0x5410);
  }
}

// The vertical taps that meet tile `down` of the windows, two registers for each row of the step. They are laid out as
// a product's sums, or TRANSPOSED as a right operand.
template <bool TRANSPOSED>
__device__ __forceinline__ void load_vertical(u32 (&taps)[4], const Element* sheet, int down) {
  const int row = threadIdx.x % 32 / 16, tap = 16 * down + threadIdx.x % 16 - row;
  const Element* run = sheet + tap * SHEET_PITCH + row * STRIP + threadIdx.x / 32 * 8;
  load_matrices<4, TRANSPOSED>(taps, within(tap, V_TAPS) ? run : zeros());
}

__device__ __forceinline__ float widen_half(u32 pair, int which) { return widen(Element{u16(pair >> 16 * which)}); }
