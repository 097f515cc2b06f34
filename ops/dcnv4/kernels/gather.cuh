// Reading a point's neighbours from the window of tiled.cuh.
//
// A round takes PIECES pieces of 16 bytes from each pixel, and wider groups take several rounds. VECTOR is how many
// channels move in one access to global memory. Odd lanes take the two pieces of a plane in reverse.
#pragma once

#include "tiled.cuh"

constexpr int PLANES = (PIECES + 1) / 2, PIECE = 16 / sizeof(Element);

using Piece = Bits<Element, PIECE>;
using Access = Bits<Element, VECTOR>;

struct Gather : Tile<PLANES, 16> {
  const Element* value;  // the group's first channel in the sample's first pixel

  __device__ __forceinline__ Gather(const Shape& shape, const Element* values)
      : Tile(shape, blockIdx.x), value(kept(values + site.input_at(shape, 0, 0))) {}

  __device__ __forceinline__ const Element* value_at(int pixel, int channel = 0) const {
    return advance(value + channel, pixel, shape.groups.value * shape.channels);
  }

  // The first channel of the piece that this lane keeps in `slot`.
  __device__ __forceinline__ static u32 channel(int round, int slot) {
    return (round * PIECES + (slot < PIECES / 2 * 2 ? slot ^ threadIdx.x % 2 : slot)) * PIECE;
  }

  // Zeros past the group's last channel, and unless `present`.
  __device__ __forceinline__ Piece load_piece(const Element* group, u32 channel, bool present = true) const {
    const Element* source = kept(group + channel);
    Piece piece;
#pragma unroll
    for (int first = 0; first < PIECE; first += VECTOR) {
      const Access part = present && channel + first < shape.channels ? load<Access>(source + first) : Access{};
#pragma unroll
      for (int i = 0; i < sizeof(Access) / 4; i++) piece.words[first * sizeof(Element) / 4 + i] = part.words[i];
    }
    return piece;
  }

  // Fills the window, and waits for all copies. A last plane with one piece has it twice, for odd and even lanes.
  __device__ __forceinline__ void stage(int round) const {
    if (round) __syncthreads();
    for_each_piece([&](char* address, int piece, bool on_map, int pixel) {
      const int channel = (round * PIECES + min(piece, PIECES - 1)) * PIECE;
#pragma unroll
      for (int first = 0; first < PIECE; first += VECTOR)
        start_copy<sizeof(Access)>(address + first * sizeof(Element), value_at(pixel, channel) + first,
                                   on_map && channel + first < shape.channels);
    });
    commit_copies();
    await_copies();
    __syncthreads();
  }

  // Calls `body(row, column, slot, piece)` for all pieces of four neighbours, which count in the pairs' order.
  template <class Body>
  __device__ __forceinline__ void visit(int round, const Pair& rows, const Pair& columns, Body body) const {
#pragma unroll
    for (int plane = 0; plane < PLANES; plane++) {
      const int count = 2 * plane + 1 < PIECES ? 2 : 1;
      Piece pieces[4][2] = {};
      if (rows.near && columns.near) {
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
#pragma unroll
          for (int i = 0; i < count; i++) pieces[corner][i] = load<Piece>(neighbour(rows, columns, corner, plane, i));
        }
      } else {
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
          const int y = top + rows.at[corner / 2], x = left + columns.at[corner % 2];
          const bool on_map = within(y, shape.down.input) && within(x, shape.across.input);
#pragma unroll
          for (int i = 0; i < count; i++)
            pieces[corner][i] = load_piece(value_at(y * shape.across.input + x), channel(round, 2 * plane + i), on_map);
        }
      }
#pragma unroll
      for (int corner = 0; corner < 4; corner++) {
#pragma unroll
        for (int i = 0; i < count; i++) body(corner / 2, corner % 2, 2 * plane + i, pieces[corner][i]);
      }
    }
  }
};
