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

  __device__ __forceinline__ Gather(const Shape& shape, const Element* values, int block)
      : Tile(shape, block), value(kept(values + site.input_at(shape, 0, 0))) {}

  __device__ __forceinline__ int pitch() const { return shape.groups.value * shape.channels; }

  __device__ __forceinline__ const Element* value_at(int pixel) const { return advance(value, pixel, pitch()); }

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
    const auto channel_of = [&](int piece) { return (round * PIECES + min(piece, PIECES - 1)) * PIECE; };
    const auto origin = [&](int piece) { return value + channel_of(piece); };
    for_each_piece(origin, [&](char* address, int piece, bool on_map, const Element*& source) {
      source = kept(source);
#pragma unroll
      for (int first = 0; first < PIECE; first += VECTOR)
        start_copy<sizeof(Access)>(address + first * sizeof(Element), source + first,
                                   on_map && channel_of(piece) + first < shape.channels);
    });
    commit_copies();
    await_copies();
    __syncthreads();
  }

  // These two call `body(corner, slot, piece)` for all pieces of a point's four neighbours.
  template <class Body>
  __device__ __forceinline__ void visit(const Near& point, Body body) const {
#pragma unroll
    for (int slot = 0; slot < PIECES; slot++) {
#pragma unroll
      for (int corner = 0; corner < 4; corner++)
        body(corner, slot, load<Piece>(point.address(corner, slot / 2, slot % 2 * 16)));
    }
  }

  template <class Body>
  __device__ __forceinline__ void visit(const Point& point, int round, Body body) const {
#pragma unroll
    for (int slot = 0; slot < PIECES; slot++) {
#pragma unroll
      for (int corner = 0; corner < 4; corner++) {
        const int y = point.y.floor + corner / 2, x = point.x.floor + corner % 2;
        const bool on_map = within(y, shape.down.input) && within(x, shape.across.input);
        body(corner, slot, load_piece(value_at(y * shape.across.input + x), channel(round, slot), on_map));
      }
    }
  }
};
