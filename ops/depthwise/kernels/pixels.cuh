// Tensor-core kernels for channels-last 16-bit tensors and kernels of up to 9x9 in a frame, at stride 1. They multiply
// by the banded matrices of banded_forward.cu, but stage pixels as they lie in memory and sort the channels apart in
// registers. So a block can take many channels of a small box, and reads whole sectors.
//
// A block owns up to CHANNELS channels, of which each warp takes four. It walks over boxes of at most 16 units, each
// ROWS rows of 8 columns in one frame; these are one side of the MMA. A kernel row meets a unit within 16 input
// columns. A lane takes every fourth of those, and odd pitches spread the lanes over the banks. Half of those stay
// unused, which costs less than to stage in pieces of 8 bytes.
//
// Compile-time settings: ELEMENT, CHANNELS, ROWS, KERNEL_HEIGHT, KERNEL_WIDTH, BLOCKS (that fit a multiprocessor).
#pragma once

#include "pipeline.cuh"

constexpr int THREADS = 8 * CHANNELS, PIXEL_BYTES = 2 * CHANNELS + 16;
constexpr int QUADS = (KERNEL_WIDTH + 10) / 4;  // of the columns that a unit reads
constexpr int IN_ROWS = ROWS + KERNEL_HEIGHT - 1;

using Pixel = Bits<Element, 4>;  // a warp's channels

// A tensor's size, and the part of each frame that is staged.
struct Side {
  Extent size;
  int rows, pitch;
  Divisor columns, crew;  // the latter's threads take turns at the rows of a column
};

struct Boxes {
  int channels, block_channels;  // multiples of 8
  int all_frames;                // of the output's whole batch
  Divisor out_frames, kernel_frames;
  Extent padding;
  Side in, out;
  int frames;  // of a box
  Divisor strips, chunks, row_boxes, column_boxes;
  int count, buffer_bytes, lookahead;
};

struct Box {
  int channel, frame, row, column;  // `frame` counts through the batch

  __device__ __forceinline__ Box(const Boxes& boxes, int group, int index) : channel(group * boxes.block_channels) {
    column = boxes.column_boxes.split(index) * boxes.out.columns.value;
    row = boxes.row_boxes.split(index) * boxes.out.rows;
    frame = index * boxes.frames;
  }
};

// Past the end of the box, repeats its last frame.
struct Unit {
  int frame, strip, chunk;
  bool exists;

  __device__ __forceinline__ Unit(const Boxes& boxes, int index) {
    strip = boxes.strips.split(index), chunk = boxes.chunks.split(index);
    exists = index < boxes.frames, frame = min(index, boxes.frames - 1);
  }

  // Of the warp's channels in its `column`.
  __device__ __forceinline__ int offset(const Side& side, int column) const {
    return (frame * side.rows + strip * ROWS) * side.pitch + (8 * chunk + column) * PIXEL_BYTES +
           threadIdx.x / 32 * 8;
  }
};

__device__ __forceinline__ int channels_from(const Boxes& boxes, int channel) {
  return min(boxes.block_channels, boxes.channels - channel);
}

// A thread takes 8 channels down one column, so its index arithmetic is done once.
// Calls visit(cell, pointer, whether that lies in the tensor).
template <class T, class Visit>
__device__ __forceinline__ void visit_pixels(T* tensor, const Boxes& boxes, const Side& side, const Box& box,
                                             const Extent& shift, Visit visit) {
  constexpr int LANES = CHANNELS / 8;
  const int channel = threadIdx.x % LANES * 8, crew = side.crew.value;
  if (channel >= channels_from(boxes, box.channel)) return;
#pragma unroll 1
  for (int place = threadIdx.x / LANES; place < boxes.frames * crew * side.columns.value; place += THREADS / LANES) {
    int image = place;
    const int own_column = side.columns.split(image), own_row = side.crew.split(image);
    int cell = (image * side.rows + own_row) * side.pitch + own_column * PIXEL_BYTES + 2 * channel;
    const bool exists = (image += box.frame) < boxes.all_frames;
    const int frame = boxes.out_frames.split(image) + shift.frames;
    const int top = box.row + shift.height, column = box.column + shift.width + own_column;
    const int height =
        exists && within(frame, side.size.frames) && within(column, side.size.width) ? side.size.height : 0;
    const int pixel =
        ((u32(image) * side.size.frames + frame) * side.size.height + top + own_row) * side.size.width + column;
    T* at = tensor + (i64(pixel) * boxes.channels + box.channel + channel);
    const i64 step = i64(crew * side.size.width) * boxes.channels;
#pragma unroll 4
    for (int row = top + own_row; row < top + side.rows; row += crew, at += step, cell += crew * side.pitch)
      visit(cell, at, within(row, height));
  }
}

// Starts filling `buffer` with a box of `tensor`, moved by `shift`, and with zeros past its edges.
__device__ __forceinline__ void stage(char* buffer, const Element* tensor, const Boxes& boxes, const Side& side,
                                      const Box& box, const Extent& shift) {
  const u32 start = kept(shared_address(buffer));
  visit_pixels(tensor, boxes, side, box, shift, [&](int cell, const Element* source, bool inside) {
    start_copy<16>(shared_pointer(start + cell), source, inside);
  });
}

__device__ __forceinline__ void stage_input(char* buffer, const Element* x, const Boxes& boxes, const Box& box,
                                            int kernel_frame) {
  const Extent& padding = boxes.padding;
  stage(buffer, x, boxes, boxes.in, box, {kernel_frame - padding.frames, -padding.height, -padding.width});
}

// An operand register: one channel of two pixels.
__device__ __forceinline__ u32 paired(const Pixel& low, const Pixel& high, int channel) {
  return __byte_perm(low.words[channel / 2], high.words[channel / 2], channel % 2 ? 0x7632 : 0x5410);
}
