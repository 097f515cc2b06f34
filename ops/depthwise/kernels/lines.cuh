// Tensor-core kernels for contiguous 16-bit tensors at any stride or dilation, and for signals. Per axis, output o and
// tap t read position (o * STRIDE + t * DILATION - PADDING) / SPREAD, if that is whole. The input gradient of a strided
// convolution has its stride as the SPREAD, and its kernel mirrored.
//
// A block owns one channel, and walks over boxes of images x frames x rows x chunks, each of which it stages with its
// padding. A unit is one chunk, of TILES tiles of 8 output columns, in one row. One side of an MMA is an item: 16
// neighbouring units. Each has its own address, so frames and rows may step as they like. Along a row, the stride and
// dilation only shape the banded matrix that a kernel row is multiplied as. Its 8x8 tiles depend on nothing but their
// diagonal, SPREAD * input tile - STRIDE * output tile.
//
// Compile-time settings:
//   ELEMENT, AXES, TILES
//   SHIFTED  whether the input's rows are not aligned to four elements; a box may then start in any column
//   FRAME_, ROW_ and COLUMN_ each with KERNEL, STRIDE, SPREAD, DILATION and PADDING; at most one of the middle three
//          is over 1
//   TAPS   of a segment; a longer kernel row is cut into several, a multiple of 8 columns apart
#pragma once

#include "pipeline.cuh"

__device__ __forceinline__ constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -((b - 1 - a) / b); }
__device__ __forceinline__ constexpr int ceil_div(int a, int b) { return -floor_div(-a, b); }

// Boxes count frames and rows in steps of SPREAD outputs, each with a phase of its own.
template <int KERNEL_, int STRIDE_, int SPREAD_, int DILATION_, int PADDING_>
struct Axis {
  static constexpr int KERNEL = KERNEL_, STRIDE = STRIDE_, SPREAD = SPREAD_, DILATION = DILATION_, PADDING = PADDING_;
  static constexpr int LOWEST = ceil_div(-PADDING, SPREAD);  // the first input that step 0 reads
  static constexpr int PHASE_TAPS = ceil_div(KERNEL, SPREAD);

  // The `nth` tap that meets an input in this phase. It may lie past the kernel.
  static __device__ __forceinline__ u32 tap(u32 phase, u32 nth) {
    return (SPREAD + PADDING + LOWEST * SPREAD - phase) % SPREAD + nth * SPREAD;
  }
  // How far past LOWEST it reads.
  static __device__ __forceinline__ u32 reach(u32 phase, u32 tap) {
    return (phase + tap * DILATION - (PADDING + LOWEST * SPREAD)) / SPREAD;
  }
};
using Frames = Axis<FRAME_KERNEL, FRAME_STRIDE, FRAME_SPREAD, FRAME_DILATION, FRAME_PADDING>;
using Rows = Axis<ROW_KERNEL, ROW_STRIDE, ROW_SPREAD, ROW_DILATION, ROW_PADDING>;
using Columns = Axis<COLUMN_KERNEL, COLUMN_STRIDE, COLUMN_SPREAD, COLUMN_DILATION, COLUMN_PADDING>;

constexpr int SEGMENTS = ceil_div(COLUMN_KERNEL, TAPS), SEGMENT_BYTES = 2 * TAPS * COLUMN_DILATION;
constexpr int BANDS = FRAME_KERNEL * ROW_KERNEL * SEGMENTS;
constexpr int SPAN = (TAPS - 1) * COLUMN_DILATION;
constexpr int FIRST_COLUMN = SHIFTED ? Columns::LOWEST : 8 * floor_div(Columns::LOWEST, 8);  // that a chunk reads
constexpr int CHUNK_COLUMNS = 8 * TILES * COLUMN_STRIDE / COLUMN_SPREAD;
constexpr int IN_TILES =
    (floor_div((8 * TILES - 1) * COLUMN_STRIDE + SPAN - COLUMN_PADDING, COLUMN_SPREAD) - FIRST_COLUMN) / 8 + 1;
constexpr int IN_PAIRS = ceil_div(IN_TILES, 2);

// On diagonal d, input column k of a tile meets output column n at tap (CORNER + 8 d + SPREAD k - STRIDE n) / DILATION.
constexpr int CORNER = FIRST_COLUMN * COLUMN_SPREAD + COLUMN_PADDING;
constexpr int FIRST_DIAGONAL = ceil_div(-CORNER - 7 * COLUMN_SPREAD, 8);
constexpr int LAST_DIAGONAL = floor_div(SPAN - CORNER + 7 * COLUMN_STRIDE, 8);

// The pair of input tiles whose first meets output tile `out` on `diagonal`, or -1.
__device__ __forceinline__ constexpr int pair_on(int diagonal, int out) {
  const int spread = diagonal + COLUMN_STRIDE * out;
  return spread >= 0 && spread % (2 * COLUMN_SPREAD) == 0 && spread / (2 * COLUMN_SPREAD) < IN_PAIRS
             ? spread / (2 * COLUMN_SPREAD)
             : -1;
}

// A tensor's size, and the part of it that is staged.
struct Side {
  Extent size;
  Divisor frames, rows, vectors, lines;  // of an image, a frame, a row, and all rows of a box
  int vector;                            // the elements that the rows' alignment lets move at once
  int pitch, frame_bytes;
  int phase_rows;  // rows are sorted by their remainder of the stride, so that neighbouring units use other banks
};

struct Boxes {
  int batch, channels;
  Side in, out;
  Divisor images, frames, rows;  // of a box, the last two in steps
  int chunks, units;
  Divisor frame_boxes, row_boxes, column_boxes;
  int count, buffer_bytes, lookahead;
};

struct Position {
  int image, frame, row, chunk;
};

__device__ __forceinline__ Position box_at(const Boxes& boxes, int index) {
  Position box = {};
  box.chunk = boxes.column_boxes.split(index) * boxes.chunks;
  if (AXES > 1) box.row = boxes.row_boxes.split(index) * boxes.rows.value;
  if (AXES > 2) box.frame = boxes.frame_boxes.split(index) * boxes.frames.value;
  box.image = index * boxes.images.value;
  return box;
}

// Within its box. Past the end, repeats the last unit.
__device__ __forceinline__ Position unit_at(const Boxes& boxes, int index) {
  Position unit = {};
  index = min(index, boxes.units - 1);
  if (AXES > 1) unit.row = boxes.rows.split(index);
  if (AXES > 2) unit.frame = boxes.frames.split(index);
  unit.image = boxes.images.split(index);
  unit.chunk = index;
  return unit;
}

__device__ __forceinline__ int input_offset(const Side& in, const Position& unit) {
  return (unit.image * in.frames.value + unit.frame * FRAME_STRIDE) * in.frame_bytes + unit.row * in.pitch +
         unit.chunk * 2 * CHUNK_COLUMNS;
}

template <int STRIDE>
__device__ __forceinline__ int row_offset(const Side& side, u32 row) {
  return (row % STRIDE * side.phase_rows + row / STRIDE) * side.pitch;
}

// Elements from the start of the tensor to that of a row of the block's channel.
__device__ __forceinline__ i64 row_start(const Boxes& boxes, const Extent& size, int image, int frame, int row) {
  i64 at = i64(image) * boxes.channels + blockIdx.x;
  if (AXES > 2) at = at * size.frames + frame;
  if (AXES > 1) at = at * size.height + row;
  return at * size.width;
}

using Octet = Vector<u32, 4>;

// The eight elements that follow the first `skipped` of `low`.
__device__ __forceinline__ Octet shifted(const Octet& low, const Octet& high, int skipped) {
  const u32 all[] = {low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2], high.at[3]};
  u32 words[6];
#pragma unroll
  for (int i = 0; i < 6; i++) words[i] = skipped & 4 ? all[i + 2] : all[i];
#pragma unroll
  for (int i = 0; i < 5; i++) words[i] = skipped & 2 ? words[i + 1] : words[i];
  Octet result;
#pragma unroll
  for (int i = 0; i < 4; i++) result.at[i] = __byte_perm(words[i], words[i + 1], skipped & 1 ? 0x5432 : 0x3210);
  return result;
}

// The `index`-th row of a box. `origin.chunk` is a column here.
template <int STRIDE>
struct Line {
  int cell, width;  // the tensor's, or 0 if the row lies outside it
  i64 at;           // of the box's first column

  __device__ __forceinline__ Line(const Boxes& boxes, const Side& side, const Position& origin, int index) {
    const int row = AXES > 1 ? side.rows.split(index) : 0;
    cell = index * side.frame_bytes + row_offset<STRIDE>(side, row);
    const int frame = AXES > 2 ? side.frames.split(index) : 0;
    const bool inside = index < boxes.batch - origin.image &&
                        (AXES < 2 || within(origin.row + row, side.size.height)) &&
                        (AXES < 3 || within(origin.frame + frame, side.size.frames));
    width = inside ? side.size.width : 0;
    const int pixels = side.size.frames * side.size.height * side.size.width;
    at = row_start(boxes, side.size, origin.image, origin.frame, origin.row) + origin.chunk +
         index * (i64(boxes.channels) * pixels) + (u32(frame) * side.size.height + row) * side.size.width;
  }
};

// Starts filling `buffer` with a box of `tensor`, and with zeros past its edges. Of rows that are not aligned to four
// elements it takes the aligned vectors that cover them, for `align` to shift.
template <bool IS_INPUT>
__device__ __forceinline__ void stage(char* buffer, const Element* tensor, const Boxes& boxes, const Side& side,
                                      const Position& origin) {
  const auto copy = [&](auto vector, auto unaligned) {
    constexpr int VECTOR = decltype(vector)::VALUE;
#pragma unroll 2
    for (int index = threadIdx.x; index < side.lines.value * side.vectors.value; index += blockDim.x) {
      int row = index;
      const int column = side.vectors.split(row) * VECTOR;
      const Line<IS_INPUT ? ROW_STRIDE : 1> line(boxes, side, origin, row);
      char* const cell = buffer + line.cell + 2 * column;
      if constexpr (decltype(unaligned)::VALUE) {
        const int start = column - int(line.at & 7), first = origin.chunk + start;
        const int count = line.width && first > -8 ? max(0, min(line.width - first, 8)) : 0;
        start_partial_copy(cell, tensor + line.at + start, 2 * count);
      } else {
        start_copy<2 * VECTOR>(cell, tensor + line.at + column, within(origin.chunk + column, line.width));
      }
    }
  };
  if (IS_INPUT ? SHIFTED : side.vector < 4) copy(Constant<8>{}, Constant<true>{});
  else if (side.vector == 8) copy(Constant<8>{}, Constant<false>{});
  else copy(Constant<4>{}, Constant<false>{});
}

// Once the copies have landed. A thread shifts a run of vectors in place, after its neighbour has read the first.
template <bool IS_INPUT>
__device__ __forceinline__ void align(char* buffer, const Boxes& boxes, const Side& side, const Position& origin) {
  constexpr int RUN = 5;  // odd, so that the runs of one long row use all banks
  if (IS_INPUT ? !SHIFTED : side.vector >= 4) return;
  const int vectors = side.vectors.value - 1, count = side.lines.value * ((vectors + RUN - 1) / RUN);
#pragma unroll 1
  for (int first = 0; first < count; first += blockDim.x) {
    int start = first + threadIdx.x;
    const Line<IS_INPUT ? ROW_STRIDE : 1> line(boxes, side, origin, side.lines.split(start));
    start *= RUN;
    const int own = line.width ? vectors - start : 0;
    char* const cells = buffer + line.cell + 16 * start;
    Octet held[RUN + 1];
#pragma unroll
    for (int i = 0; i <= RUN; i++) {
      if (own > 0 && i <= own) held[i] = load<Octet>(cells + 16 * i);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      if (i >= own) break;
      Octet values = shifted(held[i], held[i + 1], line.at & 7);
      const int padding = -origin.chunk - 8 * (start + i);  // which now holds the end of the row before
      if (padding > 0) {
#pragma unroll
        for (int k = 0; k < 4; k++) values.at[k] &= 2 * k >= padding ? ~0u : 2 * k + 1 == padding ? 0xffff0000 : 0;
      }
      store(cells + 16 * i, values);
    }
  }
  __syncthreads();
}

__device__ __forceinline__ Position input_origin(const Position& box) {
  return {box.image, box.frame * FRAME_STRIDE + Frames::LOWEST, box.row * ROW_STRIDE + Rows::LOWEST,
          box.chunk * CHUNK_COLUMNS + FIRST_COLUMN};
}
