// The tiled kernels. A block owns one group in a tile of output pixels, and a thread one of those pixels. Threads left
// over repeat the tile's first pixel.
//
// Shared memory holds a window of the input around the tile (see window.cuh), then a sheet with each thread's record.
// A point with a neighbour beyond the window is far. Far points come last, and go to global memory.
// BLOCKS is how many blocks of the largest size must fit in the registers of a multiprocessor.
#pragma once

#include "window.cuh"

constexpr int RECORD_WORDS = (RECORD * sizeof(Element) + 3) / 4, SHEET_PITCH = 4 * (RECORD_WORDS | 1);
constexpr int THREADS = 288;  // at most: MOST_THREADS in plans.py

// Moves on by `count` pixels of `pitch` elements, in one multiplication.
template <class T>
__device__ __forceinline__ T* advance(T* start, int count, int pitch) {
  return (T*)((const char*)start + u64(u32(count)) * u32(pitch * sizeof(T)));
}

// A bit for each point.
template <bool WIDE>
struct Bitset {
  using Type = u32;
};
template <>
struct Bitset<true> {
  using Type = u64;
};
using PointSet = Bitset<(POINTS > 32)>::Type;
static_assert(POINTS <= 64);

// The window has DEPTH planes, to which a lane makes accesses of ACCESS bytes.
template <int DEPTH, int ACCESS>
struct Tile {
  static constexpr int QUAD_BYTES = 128 * DEPTH;

  const Shape& shape;
  Site site;
  bool repeats, warp_repeats;
  int top, left;  // of the window
  u32 window, sheet;

  // `block` counts groups fastest, because they share sectors of memory.
  __device__ __forceinline__ Tile(const Shape& shape, int block) : shape(shape) {
    site.group = shape.groups.split(block);
    const int first_u = shape.across.tiles.split(block) * shape.across.tile.value;
    const int first_v = shape.down.tiles.split(block) * shape.down.tile.value;
    const int rows = min(shape.down.tile.value, shape.down.output.value - first_v);
    int row = threadIdx.x;
    const int u = first_u + shape.across.tile.split(row), v = first_v + row;
    repeats = row >= rows || u >= shape.across.output.value;
    warp_repeats = threadIdx.x / 32 * 32 >= rows * shape.across.tile.value;
    site.place(shape, block, repeats ? first_v : v, repeats ? first_u : u);
    top = window_start(shape.down, first_v), left = window_start(shape.across, first_u);
    window = kept(shared_address(shared_memory()));
    sheet = kept(window + shape.down.window / 2 * quad_row_bytes());
  }

  // No neighbour lies more than one pixel off the map.
  __device__ __forceinline__ static int window_start(const Axis& axis, int first) {
    return max(-1, min(first * axis.stride + axis.origin - axis.margin, axis.input + 1 - axis.window));
  }

  __device__ __forceinline__ u32 quad_row_bytes() const { return shape.across.window * (QUAD_BYTES / 2); }

  // Calls `near(k, point)` for the near points and `outside(k)` for most of those outside. Gives the rest.
  template <int UNROLLED, class NearBody, class OutsideBody>
  __device__ __forceinline__ PointSet for_each_near(NearBody near, OutsideBody outside) const {
    const u32 place = threadIdx.x * ACCESS;
    const Ruler down(shape.down, site.centre_y, top, place / 64 % 2, window, kept(quad_row_bytes() / 2), 64);
    const Ruler across(shape.across, site.centre_x, left, place / 32 % 2, place % 32, QUAD_BYTES / 2, 32);
    const Element* own = reinterpret_cast<Element*>(shared_pointer(kept(shared_address(record()))));
    PointSet far = 0;
#pragma unroll 1
    for (int column = 0; column < KERNEL_WIDTH; column++) {
#pragma unroll UNROLLED
      for (int row = 0; row < KERNEL_HEIGHT; row++) {
        const int tap = column * KERNEL_HEIGHT + row, k = tap - (REMOVE_CENTER && tap > CENTRE);
        if (REMOVE_CENTER && tap == CENTRE) continue;
        const Pair rows = down.pair(shape, shape.down, row, widen(own[2 * k + 1]));
        const Pair columns = across.pair(shape, shape.across, column, widen(own[2 * k]));
        const float weight = widen(own[2 * POINTS + k]);
        const bool is_near = rows.near & columns.near;
        const bool is_outside = (rows.outside | columns.outside) & !rows.lost & !columns.lost;
        if (!is_near & !is_outside) far |= PointSet(1) << k;
        if (is_outside) outside(k);
        if (is_near) near(k, Near{rows, columns, weight});
      }
    }
    return far;
  }

  // Calls `body(k, point)`.
  template <class Body>
  __device__ __forceinline__ void for_each_of(PointSet points, Body body) const {
    for (; points; points &= points - 1) {
      const int k = (POINTS > 32 ? __ffsll(points) : __ffs(points)) - 1;
      body(k, site.point(shape, record(), k));
    }
  }

  // The block calls `body(address, piece, on_map, position)` for every 16 bytes of the window. `piece` counts them
  // within the pixel. `position` is the pixel's pointer or index, where the sample's first pixel has `origin(piece)`.
  // A thread walks down a column of quads.
  template <class Origin, class Body>
  __device__ __forceinline__ void for_each_piece(Origin origin, Body body) const {
    const i64 step = shape.channel_at(2 * shape.across.input, 0);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < quad_row_bytes() / 16; i += blockDim.x) {
      const u32 quad = i / (8 * DEPTH), piece = i / 8 % DEPTH * 2 + i % 2, place = i / 2 % 4;
      const int x = left + 2 * quad + place % 2, height = within(x, shape.across.input) ? shape.down.input : 0;
      int y = top + place / 2;
      auto position = origin(piece) + shape.channel_at(y * shape.across.input + x, 0);
      u32 address = window + quad * QUAD_BYTES + piece / 2 * 128 + place * 32 + piece % 2 * 16;
#pragma unroll 2
      for (int row = 0; row < shape.down.window / 2; row++) {
        body(shared_pointer(address), piece, within(y, height), position);
        y += 2, position += step, address += quad_row_bytes();
      }
    }
  }

  // A record of 16-bit elements may start in the middle of a word, and does so in the sheet too.
  __device__ __forceinline__ int lead() const { return sizeof(Element) == 2 ? site.group * RECORD & 1 : 0; }

  __device__ __forceinline__ Element* record() const {
    return reinterpret_cast<Element*>(shared_pointer(sheet + threadIdx.x * SHEET_PITCH)) + lead();
  }

  // What follows the sheet.
  __device__ __forceinline__ char* spare() const { return shared_pointer(sheet + blockDim.x * SHEET_PITCH); }

  // The warp calls `body(in_sheet, in_tensor, wanted)` for each Unit of its threads' records, which start `skip` Units
  // into their rows of the sheet. `first` is pixel 0's. A thread whose record is not wanted gives a `pixel` of -1.
  template <class Unit, int COUNT, class Body>
  __device__ __forceinline__ void for_each_in_records(Unit* first, int skip, int pixel, Body body) const {
    constexpr int LANES = COUNT <= 16 ? 16 : 32, STEPS = LANES;
    const u32 lane = threadIdx.x % 32, owner = threadIdx.x - lane + lane / LANES;
    int pixels[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) pixels[step] = shuffle(pixel, 32 / LANES * step + lane / LANES);
#pragma unroll 1
    for (int i = lane % LANES; i < COUNT; i += LANES) {
      char* in_sheet = shared_pointer(kept(u32(sheet + owner * SHEET_PITCH + (skip + i) * sizeof(Unit))));
      Element* in_tensor = (Element*)kept(first + i);
#pragma unroll
      for (int step = 0; step < STEPS; step++)
        body(in_sheet + 32 / LANES * step * SHEET_PITCH, advance(in_tensor, pixels[step], shape.columns),
             pixels[step] >= 0);
      if (COUNT <= LANES) break;
    }
  }

  // Starts copying the warp's records.
  __device__ __forceinline__ void fetch_records(const Element* offset_mask) const {
    if (warp_repeats) return;
    const Element* first = offset_mask + site.group * RECORD;
    if (sizeof(Element) == 2 && shape.columns % 2) {
      for_each_in_records<const Element, RECORD>(first, lead(), site.pixel,
                                                 [](char* to, Element* from, bool) { store(to, *from); });
    } else {
      for_each_in_records<const u32, RECORD_WORDS>(reinterpret_cast<const u32*>(first - lead()), 0, site.pixel,
                                                   [](char* to, Element* from, bool) { start_copy<4>(to, from); });
    }
  }
};
