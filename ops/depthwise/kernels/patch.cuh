// How the banded kernels cut up a convolution, and how a piece lies in shared memory.
//
// A block walks over patches: boxes of channels x images x frames x rows x columns. The patches of a group of
// channels are dealt into gridDim.y splits. A block takes one split, or several in rounds if the grid is narrow.
// One channel of a patch is a plane of 16-bit elements. A plane is an array of units, each ROWS rows
// of one image, ordered by frame, then strip (run of ROWS rows), then image. One side of an MMA is
// an item: 16 neighbouring units. So a large batch fills the MMA with images and a small one with
// strips, and a unit's odd count of 16-byte pieces spreads either over all banks.
//
// Rows meet the MMA in pairs, eight columns at a time, which follows the band more closely than sixteen columns
// of one row. Output rows o and o + 1, with o even, meet input row o + s - padding through kernel rows s and
// s - 1. So a kernel of height K has K + 1 such shifts s.
//
// fp32 is cut into three bf16 parts, a plane each, whose six largest products give fp32 accuracy.
//
// Compile-time settings:
//   ELEMENT, CHANNELS_LAST
//   VOLUME       whether the convolution is 3-D
//   TILES        a patch's output columns, in eights
//   LEFT, RIGHT  how many tiles the kernel reaches to either side
//   HALO         whether a row spans several patches, which then hold their neighbours' edges too
//   ROWS         even
//   MAX_THREADS  limits the registers
//   ROW_DILATION, COLUMN_DILATION  a dilated kernel runs as a dense one, with zeros between its taps
#pragma once

#include "extent.cuh"

template <class T> struct OperandOf {
  using Type = T;
};
template <> struct OperandOf<f32> {
  using Type = bf16;
};
using Operand = OperandOf<Element>::Type;

constexpr int PARTS = same_type<Element, f32> ? 3 : 1;
constexpr int PRODUCTS = PARTS * (PARTS + 1) / 2;
constexpr int BAND_TILES = LEFT + 1 + RIGHT;
constexpr bool DILATED = ROW_DILATION > 1 || COLUMN_DILATION > 1;
constexpr int ROW_PAIRS = ROWS / 2;
constexpr int HALO_LEFT = HALO ? LEFT : 0;
constexpr int IN_TILES = HALO ? TILES + LEFT + RIGHT : TILES;

// Which part of each operand a product takes. Tensor cores truncate their sums, so the small ones go first.
__device__ __forceinline__ int first_part(int product) { return PARTS == 1 ? 0 : 0x001012 >> 4 * product & 3; }
__device__ __forceinline__ int second_part(int product) { return PARTS == 1 ? 0 : 0x010210 >> 4 * product & 3; }

template <int TILE_COUNT, class Cell>
struct Layout {
  static constexpr int COLUMNS = 8 * TILE_COUNT;
  static constexpr int CELL_BYTES = sizeof(Cell);
  static constexpr int ROW_BYTES = COLUMNS * CELL_BYTES;
  static constexpr int UNIT_BYTES = ROWS * ROW_BYTES | 16;
};
using InLayout = Layout<IN_TILES, Operand>;

// Shared memory opens with a unit of zeros, long enough to start in any bank. It stands in for padding.
constexpr int ZERO_BYTES = ((ROWS < 4 ? 4 : ROWS) * InLayout::ROW_BYTES + 255) / 128 * 128;

// A tensor's size, and how much of it a patch holds.
struct Side {
  Extent size;
  Divisor frames, strips;
  int plane_bytes;
  int vector;  // elements per access to global memory
};

struct Patching {
  int batch, channels;
  Extent kernel, padding;
  Side in, out;
  Divisor images;
  int block_channels;
  Divisor channel_vectors;  // per block, when channels are last
  Divisor frame_patches, row_patches, column_patches;
  int patches;
  Divisor channel_groups;
  int lookahead;  // 1 if the next patch starts to load during the products
};

// Of the weight as it is stored.
__device__ __forceinline__ int stored_height(const Patching& p) { return u32(p.kernel.height - 1) / ROW_DILATION + 1; }
__device__ __forceinline__ int stored_width(const Patching& p) { return u32(p.kernel.width - 1) / COLUMN_DILATION + 1; }

// Planes are filled by asynchronous copies only if those need not rearrange anything.
constexpr bool COPIES_DIRECTLY = !CHANNELS_LAST && PARTS == 1;

// A block's place in its walk.
struct Turn {
  int slot, group, split, patch;

  __device__ __forceinline__ Turn(const Patching& p, int slot) : slot(slot), split(slot) {
    group = p.channel_groups.split(split);
    patch = split;
  }
  __device__ __forceinline__ explicit Turn(const Patching& p) : Turn(p, blockIdx.y * gridDim.x + blockIdx.x) {}

  __device__ __forceinline__ bool exists() const { return split < gridDim.y; }
  __device__ __forceinline__ bool opens_split() const { return patch == split; }
  __device__ __forceinline__ bool closes_split(const Patching& p) const { return patch + gridDim.y >= p.patches; }
  __device__ __forceinline__ Turn next(const Patching& p) const {
    if (closes_split(p)) return Turn(p, slot + gridDim.x * gridDim.y);
    Turn following = *this;
    following.patch += gridDim.y;
    return following;
  }
};

struct Origin {
  int channel, channels, image, frame, row, column;
};

// Where a patch starts in the output and in the input, which leaves out padding rows and frames.
struct Patch {
  Origin out, in;

  __device__ __forceinline__ Patch(const Patching& p, const Turn& turn) {
    int rest = turn.patch;
    out.channel = turn.group * p.block_channels;
    out.channels = min(p.block_channels, p.channels - out.channel);
    out.column = HALO ? p.column_patches.split(rest) * 8 * TILES : 0;
    out.row = p.row_patches.split(rest) * p.out.strips.value * ROWS;
    out.frame = VOLUME ? p.frame_patches.split(rest) * p.out.frames.value : 0;
    out.image = rest * p.images.value;
    in = out;
    in.frame = VOLUME ? max(0, out.frame - p.padding.frames) : 0;
    in.row = max(0, out.row - p.padding.height);
    in.column -= 8 * HALO_LEFT;
  }
};

__device__ __forceinline__ int out_units(const Patching& p) {
  return p.out.frames.value * p.out.strips.value * p.images.value;
}

// The shuffle tells the compiler that all lanes agree, which moves a warp's bookkeeping to uniform registers.
__device__ __forceinline__ int warp_index() { return shuffle(threadIdx.x / 32, 0); }

__device__ __forceinline__ void clear_shared(int offset, int bytes) {
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x)
    store(shared_memory() + offset + at, Vector<u32, 4>{});
}

struct Unit {
  int image, strip, frame;

  // Past the end of the patch, repeats its last unit.
  __device__ __forceinline__ Unit(const Patching& p, int index) {
    int rest = min(index, out_units(p) - 1);
    image = p.images.split(rest);
    strip = VOLUME ? p.out.strips.split(rest) : rest;
    frame = VOLUME ? rest : 0;
  }
};

// How far from a unit's own place in an input plane lies `row`: one of its rows plus a shift.
struct RowOffset {
  int strips, bytes;

  __device__ __forceinline__ RowOffset(const Patching& p, const Patch& patch, int row) {
    constexpr int BIAS = 1 << 20;  // strips; makes the division round down
    const u32 biased = row + patch.out.row - p.padding.height - patch.in.row + BIAS * ROWS;
    strips = biased / ROWS - BIAS;
    bytes = strips * p.images.value * InLayout::UNIT_BYTES + biased % ROWS * InLayout::ROW_BYTES;
  }
};

// The frame of an input plane that an output unit meets through one kernel frame.
struct InputFrame {
  int start, bytes;
  int unit_offset;

  __device__ __forceinline__ InputFrame(const Patching& p, const Patch& patch, int plane, int unit_index,
                                        int kernel_frame) {
    start = plane, bytes = p.in.strips.value * p.images.value * InLayout::UNIT_BYTES;
    if constexpr (VOLUME) {
      const Unit unit(p, unit_index);
      const int frame = patch.out.frame + unit.frame + kernel_frame - p.padding.frames - patch.in.frame;
      start += frame * bytes;
      if (!within(frame, p.in.frames.value)) bytes = 0;
      unit_index = unit.strip * p.images.value + unit.image;
    }
    unit_offset = unit_index * InLayout::UNIT_BYTES;
  }

  // Padding is read from the zeros, in the banks that the row would have.
  __device__ __forceinline__ const char* row(int offset) const {
    const int at = start + offset;
    return shared_memory() + (within(offset, bytes) ? at : at & 0x70);
  }
};

// The input tile that output tile `out` meets through tile `band` of the band. It may lie outside the patch.
__device__ __forceinline__ constexpr int in_tile(int out, int band) { return out + band - LEFT + HALO_LEFT; }

// The part of `value` that an operand can hold. `value` keeps the rest.
__device__ __forceinline__ u16 take_part(f32& value) {
  const u32 bits = __float_as_uint(value) & 0xffff0000;  // rounding could overflow
  value -= __uint_as_float(bits);
  return bits >> 16;
}
__device__ __forceinline__ u16 take_part(Operand& value) { return value.bits; }
