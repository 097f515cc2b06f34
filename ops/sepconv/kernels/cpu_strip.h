// Moves pixels between tensors of any strides and the buffers that the arithmetic reads. Whatever lies beyond a
// tensor's edge loads as zero and is not stored.
#pragma once

#include "buffer.h"
#include "lanes.h"
#include "tasks.h"

constexpr int ROWS = 4;           // of a strip: they share each load of the input
constexpr i64 STRIP_WIDTH = 128;  // long enough for the prefetcher, and a strip of 51 taps still fits the L2 cache

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }

// Written by `_describe` in cpu.py. A plane is a channel or a tap.
struct Map {
  Element* data;
  i64 batch, planes, height, width;
  i64 sample_stride, plane_stride, row_stride, column_stride;

  Element* at(i64 sample, i64 plane, i64 y, i64 x) const {
    return data + sample * sample_stride + plane * plane_stride + y * row_stride + x * column_stride;
  }

  INLINE Lanes load(i64 sample, i64 plane, i64 y, i64 x) const {
    if (y >= height || x >= width) return Lanes{};
    const Element* source = at(sample, plane, y, x);
    if (column_stride == 1 && x + LANES <= width) return load_lanes(source);
    Element gathered[LANES] = {};
    for (i64 lane = 0; lane < least(LANES, width - x); ++lane) gathered[lane] = source[lane * column_stride];
    return load_lanes(gathered);
  }

  INLINE void store(i64 sample, i64 plane, i64 y, i64 x, Lanes value) const {
    if (y >= height || x >= width) return;
    Element* target = at(sample, plane, y, x);
    if (column_stride == 1 && x + LANES <= width) return store_lanes(target, value);
    Element rounded[LANES];
    store_lanes(rounded, value);
    for (i64 lane = 0; lane < least(LANES, width - x); ++lane) target[lane * column_stride] = rounded[lane];
  }

  Map plane(i64 index) const {
    Map one = *this;
    one.data += index * plane_stride;
    one.planes = 1;
    return one;
  }
};

// One plane of a block: ROWS x LANES pixels.
using Block = Lanes[ROWS];

// All planes of ROWS rows of up to STRIP_WIDTH pixels, block after block.
class Strip {
 public:
  Strip(i64 planes, i64 width) : planes(planes), blocks(planes * divide_up(least(width, STRIP_WIDTH), LANES)) {}
  bool allocated() const { return blocks; }
  Block* operator[](i64 block) const { return blocks + block * planes; }

  void load(const Map& map, i64 sample, i64 y, i64 x) const {
    each(map, x, [&](Lanes& value, i64 plane, int row, i64 column) {
      value = map.load(sample, plane, y + row, column);
    });
  }
  void store(const Map& map, i64 sample, i64 y, i64 x) const {
    each(map, x, [&](Lanes& value, i64 plane, int row, i64 column) {
      map.store(sample, plane, y + row, column, value);
    });
  }
  void clear(i64 block) const { memset((*this)[block], 0, planes * sizeof(Block)); }

  static i64 block_count(const Map& map, i64 x) { return divide_up(least(map.width - x, STRIP_WIDTH), LANES); }

 private:
  // Follows the tensor's own order in memory.
  template <class Visit>
  INLINE void each(const Map& map, i64 x, const Visit& visit) const {
    const i64 count = block_count(map, x);
    for (int row = 0; row < ROWS; ++row) {
      if (map.column_stride <= map.plane_stride) {
        for (i64 plane = 0; plane < planes; ++plane) {
          for (i64 block = 0; block < count; ++block) visit((*this)[block][plane][row], plane, row, x + block * LANES);
        }
      } else {
        for (i64 block = 0; block < count; ++block) {
          for (i64 plane = 0; plane < planes; ++plane) visit((*this)[block][plane][row], plane, row, x + block * LANES);
        }
      }
    }
  }

  const i64 planes;
  const Buffer<Block> blocks;
};

// A rectangle of the input or of its gradient, plane by plane.
class Patch {
 public:
  // An odd number of vectors to a row spreads a column over all sets of the cache.
  Patch(i64 planes, i64 height, i64 width)
      : pitch((divide_up(width, LANES) | 1) * LANES), planes(planes), height(height), values(planes * height * pitch) {}
  bool allocated() const { return values; }
  Real* at(i64 plane, i64 y, i64 x) const { return values + (plane * height + y) * pitch + x; }

  void load(const Map& map, i64 sample, i64 y, i64 x) const {
    each([&](Real* run, i64 plane, i64 row, i64 column) {
      store_lanes(run, map.load(sample, plane, y + row, x + column));
    });
  }
  void store(const Map& map, i64 sample, i64 y) const {
    each([&](Real* run, i64 plane, i64 row, i64 column) {
      map.store(sample, plane, y + row, column, load_lanes(run));
    });
  }
  void clear() const { memset(values, 0, planes * height * pitch * sizeof(Real)); }

  const i64 pitch;

 private:
  template <class Visit>
  INLINE void each(const Visit& visit) const {
    for (i64 plane = 0; plane < planes; ++plane) {
      for (i64 row = 0; row < height; ++row) {
        for (i64 column = 0; column < pitch; column += LANES) visit(at(plane, row, column), plane, row, column);
      }
    }
  }

  const i64 planes, height;
  const Buffer<Real> values;
};
