// The tiled kernels. A block owns one group in a tile of output pixels, and a thread one of those pixels. Threads left
// over repeat the tile's first pixel.
//
// Shared memory holds a window of the input around the tile, then a sheet with each thread's record. A point with a
// neighbour beyond the window is far, and goes to global memory instead.
//
// The window is made of quads of 2x2 pixels. A plane of a quad has 32 bytes of each pixel, and so covers every bank
// once. Wherever a point lies, its four neighbours take the four places of a quad. Lanes visit them by place, each in
// an order of its own, so random offsets cause no bank conflicts.
#pragma once

#include "sampling.cuh"

constexpr int RECORD_WORDS = (RECORD * sizeof(Element) + 3) / 4, SHEET_PITCH = 4 * (RECORD_WORDS | 1);

// Moves on by `count` pixels of `pitch` elements, in one multiplication.
template <class T>
__device__ __forceinline__ T* advance(T* start, int count, int pitch) {
  return (T*)((const char*)start + i64(count) * int(pitch * sizeof(T)));
}

// A point's two neighbours on one axis, in the order in which a lane visits them.
struct Pair {
  u32 at[2];  // in the window
  float shares[2];
  bool swapped, near;

  __device__ __forceinline__ Pair(const Coordinate& coordinate, const Axis& axis, int start, u32 first_parity) {
    const u32 floor = coordinate.floor - start, swap = (floor ^ first_parity) & 1;
    swapped = swap;
    at[0] = floor + swap, at[1] = floor + 1 - swap;
    shares[0] = coordinate.share(swap), shares[1] = coordinate.share(!swap);
    near = within(floor, axis.window - 1);
  }
};

// A lane makes accesses of ACCESS bytes to a window of DEPTH planes.
template <int DEPTH, int ACCESS>
struct Tile {
  static constexpr int QUAD_BYTES = 128 * DEPTH;

  const Shape& shape;
  Site site;
  bool repeats;
  int top, left;  // of the window
  u32 window, sheet;
  u32 first_place;  // where in a quad's plane this lane makes its first access

  // `block` counts groups fastest, because they share sectors of memory.
  __device__ __forceinline__ Tile(const Shape& shape, int block) : shape(shape) {
    site.group = shape.groups.split(block);
    const int first_u = shape.across.tiles.split(block) * shape.across.tile.value;
    const int first_v = shape.down.tiles.split(block) * shape.down.tile.value;
    int row = threadIdx.x;
    const int u = first_u + shape.across.tile.split(row), v = first_v + row;
    repeats = row >= shape.down.tile.value || v >= shape.down.output.value || u >= shape.across.output.value;
    site.place(shape, block, repeats ? first_v : v, repeats ? first_u : u);
    top = window_start(shape.down, first_v), left = window_start(shape.across, first_u);
    window = kept(shared_address(shared_memory()));
    sheet = kept(window + shape.down.window / 2 * shape.quads_across.value * QUAD_BYTES);
    first_place = kept(threadIdx.x * ACCESS % 128);
  }

  // No neighbour lies more than one pixel off the map.
  __device__ __forceinline__ static int window_start(const Axis& axis, int first) {
    return max(-1, min(first * axis.stride + axis.origin - axis.margin, axis.input + 1 - axis.window));
  }

  __device__ __forceinline__ Pair rows(const Point& point) const {
    return Pair(point.y, shape.down, top, first_place / 64);
  }
  __device__ __forceinline__ Pair columns(const Point& point) const {
    return Pair(point.x, shape.across, left, first_place / 32);
  }

  // This lane's access number `turn` to one of a near point's neighbours.
  __device__ __forceinline__ char* neighbour(const Pair& rows, const Pair& columns, int corner, int plane,
                                             int turn) const {
    const u32 quad = window + rows.at[corner / 2] / 2 * (shape.quads_across.value * QUAD_BYTES) +
                     columns.at[corner % 2] / 2 * QUAD_BYTES;
    return shared_pointer(quad | (first_place ^ (32 * corner + ACCESS * turn))) + 128 * plane;
  }

  // The block calls `body(address, piece, on_map, pixel)` for every 16 bytes of the window. `piece` counts them within
  // the pixel, and `pixel` counts within the sample.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(Body body) const {
    const u32 lane = threadIdx.x % 8, first_x = kept(left + lane / 2 % 2), first_y = kept(top + lane / 4);
    u32 line = threadIdx.x / 8;
#pragma unroll 2
    for (u32 address = window + 16 * threadIdx.x; address < sheet; address += 16 * blockDim.x, line += blockDim.x / 8) {
      int quad = line / DEPTH;
      const int x = first_x + 2 * shape.quads_across.split(quad), y = first_y + 2 * quad;
      const int plane = (4 % DEPTH ? line : threadIdx.x / 8) % DEPTH;  // blocks are whole warps
      const bool on_map = within(y, shape.down.input) && within(x, shape.across.input);
      body(shared_pointer(address), 2 * plane + lane % 2, on_map, y * shape.across.input + x);
    }
  }

  // A record of 16-bit elements may start in the middle of a word, and does so in the sheet too.
  __device__ __forceinline__ int lead() const { return sizeof(Element) == 2 ? site.group * RECORD & 1 : 0; }

  __device__ __forceinline__ Element* record() const {
    return reinterpret_cast<Element*>(shared_pointer(sheet + threadIdx.x * SHEET_PITCH)) + lead();
  }

  // What follows the sheet.
  __device__ __forceinline__ char* spare() const { return shared_pointer(sheet + blockDim.x * SHEET_PITCH); }

  // The warp calls `body(in_sheet, in_tensor)` for each Unit of its threads' records, which start `skip` Units into
  // their rows of the sheet. `first` is pixel 0's.
  template <class Unit, int COUNT, class Body>
  __device__ __forceinline__ void for_each_in_records(Unit* first, int skip, Body body) const {
    constexpr int LANES = COUNT <= 16 ? 16 : 32, STEPS = LANES;
    const u32 lane = threadIdx.x % 32, owner = threadIdx.x - lane + lane / LANES;
    int pixels[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) pixels[step] = shuffle(site.pixel, 32 / LANES * step + lane / LANES);
#pragma unroll 1
    for (int i = lane % LANES; i < COUNT; i += LANES) {
      char* in_sheet = shared_pointer(kept(u32(sheet + owner * SHEET_PITCH + (skip + i) * sizeof(Unit))));
      Element* in_tensor = (Element*)kept(first + i);
#pragma unroll
      for (int step = 0; step < STEPS; step++)
        body(in_sheet + 32 / LANES * step * SHEET_PITCH, advance(in_tensor, pixels[step], shape.columns));
      if (COUNT <= LANES) break;
    }
  }

  // Starts copying the warp's records.
  __device__ __forceinline__ void fetch_records(const Element* offset_mask) const {
    const Element* first = offset_mask + site.group * RECORD;
    if (sizeof(Element) == 2 && shape.columns % 2) {
      for_each_in_records<const Element, RECORD>(first, lead(), [](char* to, Element* from) { store(to, *from); });
    } else {
      for_each_in_records<const u32, RECORD_WORDS>(reinterpret_cast<const u32*>(first - lead()), 0,
                                                   [](char* to, Element* from) { start_copy<4>(to, from); });
    }
  }
};
