// Moves patches between global memory, in either layout, and planes in shared memory (see patch.cuh).
#pragma once

#include "patch.cuh"

constexpr int WIDEST_VECTOR = 16 / sizeof(Element);

// The `index`-th run of STEP columns in a patch, counting along rows, then frames. `index` keeps what is left over.
template <class L, int STEP>
struct Place {
  int frame, row, column;  // in the tensor
  int cell;                // bytes into a plane, for the first image
  bool row_inside;

  __device__ __forceinline__ Place(const Patching& p, const Side& side, const Origin& origin, int& index) {
    constexpr u32 PER_ROW = L::COLUMNS / STEP;
    const u32 in_unit = u32(index) % (ROWS * PER_ROW);
    index = u32(index) / (ROWS * PER_ROW);
    const int strip = side.strips.split(index), patch_frame = VOLUME ? side.frames.split(index) : 0;
    frame = origin.frame + patch_frame;
    row = origin.row + strip * ROWS + in_unit / PER_ROW;
    column = origin.column + in_unit % PER_ROW * STEP;
    cell = (patch_frame * side.strips.value + strip) * p.images.value * L::UNIT_BYTES + in_unit * STEP * L::CELL_BYTES;
    row_inside = row < side.size.height && (!VOLUME || frame < side.size.frames);
  }

  static __device__ __forceinline__ int count(const Side& side) {
    return side.frames.value * side.strips.value * ROWS * (L::COLUMNS / STEP);
  }

  // Elements from the start of the tensor, where `map` counts whole maps.
  __device__ __forceinline__ i64 pixel(const Extent& size, i64 map) const {
    return ((VOLUME ? map * size.frames + frame : map) * size.height + row) * size.width + column;
  }
};

template <int COUNT>
__device__ __forceinline__ void store_parts(char* cell, int plane_bytes, Vector<Element, COUNT> values) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    Vector<u16, COUNT> operands;
#pragma unroll
    for (int i = 0; i < COUNT; i++) operands.at[i] = take_part(values.at[i]);
    store(cell + part * plane_bytes, operands);
  }
}

// Contiguous tensors: a thread takes one place through all images, so its index arithmetic is done once.
// Calls visit(cell, element offset, elements between images, images that exist there).
template <class L, int VECTOR, int PLANES, class Visit>
__device__ __forceinline__ void visit_columns(const Patching& p, const Side& side, const Origin& origin, Visit visit) {
  const i64 image_step = i64(p.channels) * side.size.frames * side.size.height * side.size.width;
  const i64 first_map = i64(origin.image) * p.channels + origin.channel;
  const int images = min(p.images.value, p.batch - origin.image);
  const int count = origin.channels * Place<L, VECTOR>::count(side);
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    int channel = index;
    const Place<L, VECTOR> place(p, side, origin, channel);
    const bool inside = place.row_inside && within(place.column, side.size.width);
    visit(channel * PLANES * side.plane_bytes + place.cell, place.pixel(side.size, first_map + channel), image_step,
          inside ? images : 0);
  }
}

template <class L, int VECTOR>
__device__ __forceinline__ void stage_contiguous(char* planes, const Element* tensor, const Patching& p,
                                                 const Side& side, const Origin& origin) {
  using Values = Vector<Element, VECTOR>;
  visit_columns<L, VECTOR, PARTS>(p, side, origin, [&](int cell, i64 at, i64 image_step, int images) {
    const Element* source = tensor + at;
    char* target = planes + cell;
    if constexpr (COPIES_DIRECTLY && VECTOR > 1) {
      const int present = min(p.images.value, p.batch - origin.image);
      if (!images) source = tensor, image_step = 0;
#pragma unroll 8
      for (int image = 0; image < present; image++, source += image_step) {
        start_copy<sizeof(Values)>(target + image * L::UNIT_BYTES, source, images > 0);
      }
#pragma unroll 1
      for (int image = present; image < p.images.value; image++)
        store(target + image * L::UNIT_BYTES, Bits<Element, VECTOR>{});
    } else {
      constexpr int IN_FLIGHT = VECTOR == 1 ? 16 : 16 / VECTOR;
#pragma unroll 1
      for (int first = 0; first < p.images.value; first += IN_FLIGHT, target += IN_FLIGHT * L::UNIT_BYTES) {
        Values values[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++, source += image_step) {
          if (first + i < images) values[i] = load<Values>(source);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
          if (first + i < p.images.value) store_parts(target + i * L::UNIT_BYTES, side.plane_bytes, values[i]);
        }
      }
    }
  });
}

template <class L, int VECTOR>
__device__ __forceinline__ void unstage_contiguous(Element* tensor, const char* planes, const Patching& p,
                                                   const Side& side, const Origin& origin) {
  visit_columns<L, VECTOR, 1>(p, side, origin, [&](int cell, i64 at, i64 image_step, int images) {
    Element* target = tensor + at;
#pragma unroll 4
    for (int image = 0; image < images; image++, target += image_step) {
      store(target, load<Bits<Element, VECTOR>>(planes + cell + image * L::UNIT_BYTES));
    }
  });
}

// Channels-last tensors: a thread takes VECTOR channels of two neighbouring pixels, and transposes them in registers.
template <class L, int VECTOR, int PLANES>
struct PixelPair {
  int cell;
  i64 at;
  bool inside[2];

  __device__ __forceinline__ PixelPair(const Patching& p, const Side& side, const Origin& origin, int index) {
    const int channel = p.channel_vectors.split(index) * VECTOR;
    const Place<L, 2> place(p, side, origin, index);
    const int image = index;
    cell = channel * PLANES * side.plane_bytes + place.cell + image * L::UNIT_BYTES;
    at = place.pixel(side.size, origin.image + image) * p.channels + origin.channel + channel;
    const bool exists =
        place.row_inside && image < min(p.images.value, p.batch - origin.image) && channel < origin.channels;
    inside[0] = exists && within(place.column, side.size.width);
    inside[1] = exists && within(place.column + 1, side.size.width);
  }

  static __device__ __forceinline__ int count(const Patching& p, const Side& side) {
    return p.images.value * Place<L, 2>::count(side) * p.channel_vectors.value;
  }
};

constexpr int PAIRS_IN_FLIGHT = MAX_THREADS <= 384 ? 6 : 4;  // per thread, as the registers allow

// A load holds a whole line of the little L1 cache that shared memory leaves, and an asynchronous copy holds none.
// So a patch that fits the block's registers first lands in the planes' space as it is, and is transposed from there.
template <class L>
__device__ __forceinline__ void stage_in_place(char* planes, const Element* tensor, const Patching& p, const Side& side,
                                               const Origin& origin) {
  using Pair = PixelPair<L, WIDEST_VECTOR, 1>;
  using Pixel = Bits<Element, WIDEST_VECTOR>;
  const int count = Pair::count(p, side);
  Pixel pixels[PAIRS_IN_FLIGHT][2] = {};
  int cells[PAIRS_IN_FLIGHT] = {};
#pragma unroll
  for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
    const int index = i * blockDim.x + threadIdx.x;
    if (index >= count) break;
    const Pair pair(p, side, origin, index);
    cells[i] = pair.cell;
#pragma unroll
    for (int k = 0; k < 2; k++) {
      const Element* source = pair.inside[k] ? tensor + pair.at + k * p.channels : tensor;
      start_copy<16>(planes + 16 * (k * count + index), source, pair.inside[k]);
    }
  }
  commit_copies();
  await_copies();
#pragma unroll
  for (int i = 0; i < 2 * PAIRS_IN_FLIGHT; i++) {
    const int index = i / 2 * blockDim.x + threadIdx.x;
    if (index < count) pixels[i / 2][i % 2] = load<Pixel>(planes + 16 * (i % 2 * count + index));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
    if (i * blockDim.x + threadIdx.x >= count) break;
#pragma unroll
    for (int c = 0; c < WIDEST_VECTOR; c++) store(planes + cells[i] + c * side.plane_bytes, gather(pixels[i], c));
  }
}

template <class L, int VECTOR>
__device__ __forceinline__ void stage_channels_last(char* planes, const Element* tensor, const Patching& p,
                                                    const Side& side, const Origin& origin) {
  using Pair = PixelPair<L, VECTOR, PARTS>;
  using Pixel = Bits<Element, VECTOR>;
  const int count = Pair::count(p, side);
  if constexpr (VECTOR == WIDEST_VECTOR && PARTS == 1) {
    if (count <= PAIRS_IN_FLIGHT * blockDim.x) return stage_in_place<L>(planes, tensor, p, side, origin);
  }
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += PAIRS_IN_FLIGHT * blockDim.x) {
    Pixel pixels[PAIRS_IN_FLIGHT][2] = {};
    int cells[PAIRS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
      const Pair pair(p, side, origin, first + i * blockDim.x);
      cells[i] = pair.cell;
      if (pair.inside[0]) pixels[i][0] = load<Pixel>(tensor + pair.at);
      if (pair.inside[1]) pixels[i][1] = load<Pixel>(tensor + pair.at + p.channels);
    }
#pragma unroll
    for (int i = 0; i < PAIRS_IN_FLIGHT; i++) {
      if (first + i * blockDim.x >= count) break;
#pragma unroll
      for (int c = 0; c < VECTOR; c++) {
        char* cell = planes + cells[i] + c * PARTS * side.plane_bytes;
        if constexpr (PARTS > 1) store_parts<2>(cell, side.plane_bytes, {pixels[i][0].get(c), pixels[i][1].get(c)});
        else store(cell, gather(pixels[i], c));
      }
    }
  }
}

template <class L, int VECTOR>
__device__ __forceinline__ void unstage_channels_last(Element* tensor, const char* planes, const Patching& p,
                                                      const Side& side, const Origin& origin, int threads) {
  using Pair = PixelPair<L, VECTOR, 1>;
  const int count = Pair::count(p, side);
#pragma unroll 2
  for (int index = threadIdx.x; index < count; index += threads) {
    const Pair pair(p, side, origin, index);
    if (!pair.inside[0]) continue;
    Bits<Element, 2> columns[VECTOR];
#pragma unroll
    for (int c = 0; c < VECTOR; c++) columns[c] = load<Bits<Element, 2>>(planes + pair.cell + c * side.plane_bytes);
#pragma unroll
    for (int which = 0; which < 2; which++) {
      if (pair.inside[which]) store(tensor + pair.at + which * p.channels, gather(columns, which));
    }
  }
}

// Starts filling `planes` with a patch of `tensor`, and with zeros past its edges.
template <class L>
__device__ __forceinline__ void stage(char* planes, const Element* tensor, const Patching& p, const Side& side,
                                      const Origin& origin) {
  with_vector<WIDEST_VECTOR>(side.vector, [&](auto vector) {
    if constexpr (CHANNELS_LAST) stage_channels_last<L, decltype(vector)::VALUE>(planes, tensor, p, side, origin);
    else stage_contiguous<L, decltype(vector)::VALUE>(planes, tensor, p, side, origin);
  });
}

// If channels are last, the block's first `threads` may do this alone.
template <class L>
__device__ __forceinline__ void unstage(Element* tensor, const char* planes, const Patching& p, const Side& side,
                                        const Origin& origin, int threads) {
  with_vector<WIDEST_VECTOR>(side.vector, [&](auto vector) {
    if constexpr (CHANNELS_LAST)
      unstage_channels_last<L, decltype(vector)::VALUE>(tensor, planes, p, side, origin, threads);
    else unstage_contiguous<L, decltype(vector)::VALUE>(tensor, planes, p, side, origin);
  });
}

// When channels are last, all channels of a patch lie together: in one piece per frame, or per row if it has a halo.
// The blocks that will read a piece each prefetch a part of it.
template <class L>
__device__ __forceinline__ void prefetch_channels_last(const Element* tensor, const Patching& p, const Side& side,
                                                       const Origin& origin) {
  const int images = min(p.images.value, p.batch - origin.image), column = max(0, origin.column);
  const int rows = min(side.strips.value * ROWS, side.size.height - origin.row);
  const i64 pixels = HALO ? min(side.size.width, origin.column + L::COLUMNS) - column : rows * side.size.width;
  int image = HALO ? threadIdx.x / ROWS : threadIdx.x;
  const int row = HALO ? side.strips.split(image) * ROWS + threadIdx.x % ROWS : 0;
  const int frame = VOLUME ? origin.frame + side.frames.split(image) : 0;
  if (image >= images || frame >= side.size.frames || row >= rows) return;
  const i64 line = (i64(origin.image + image) * side.size.frames + frame) * side.size.height + origin.row + row;
  const i64 start = (line * side.size.width + column) * p.channels + pixels * origin.channel;
  const i64 first = start / WIDEST_VECTOR * WIDEST_VECTOR;
  const i64 end = (start + pixels * origin.channels) / WIDEST_VECTOR * WIDEST_VECTOR;
  if (pixels > 0 && end > first) prefetch(tensor + first, (end - first) * sizeof(Element));
}

// Takes a block through its patches:
//   load(buffer, patch)       starts to stage a patch
//   prepare(patch)            runs before the first patch of a split
//   use(buffer, patch, turn)  sees all that those two did, and ends with a barrier if they would disturb it
// Lookahead loads the next patch into a second buffer if planes are copied directly. If channels are last it calls
// foresee(patch) instead.
template <class Load, class Prepare, class Foresee, class Use>
__device__ __forceinline__ void walk(const Patching& p, Load load, Prepare prepare, Foresee foresee, Use use) {
  const int two_buffers = COPIES_DIRECTLY && p.lookahead;
  Turn turn(p), loading(p);
  int buffer = 0;
  bool ready = false;
  // Each step appears once, which keeps the code small.
#pragma unroll 1
  while (turn.exists()) {
    if ((two_buffers || !ready) && loading.exists()) {
      load(buffer ^ ready, Patch(p, loading));
      commit_copies();
      loading = loading.next(p);
    }
    if (ready) {
      if (CHANNELS_LAST && p.lookahead && loading.exists()) foresee(Patch(p, loading));
      use(buffer, Patch(p, turn), turn);
      turn = turn.next(p), buffer ^= two_buffers, ready = false;
      if (!two_buffers || !turn.exists()) continue;
    }
    if (turn.opens_split()) prepare(Patch(p, turn));
    await_copies();
    __syncthreads();
    ready = true;
  }
}
