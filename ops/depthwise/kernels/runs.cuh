// How the direct kernels cut up a convolution. They take any stride, dilation, multiplier and element type.
//
// A thread takes one run at a time: RUN neighbouring columns of LANES channels in STACK rows, in registers. A block
// owns `across` such sets of channels, side by side in its lanes, and the blockIdx.y-th split of all runs.
// Kernel rows are taken TAPS taps at a time.
//
// Compile-time settings:
//   ELEMENT, CHANNELS_LAST, RUN, TAPS
//   STACK             over 1 only if rows have no stride or dilation; a loaded row then feeds all that it meets
//   BLOCKS            that must fit a multiprocessor, or 0
//   VOLUME            whether the convolution is 3-D
//   STRIDE, DILATION  along a row
//   WHOLE_ROW         whether TAPS is the kernel's width
//   LONG_SUM          whether a run's sums have so many terms that each kernel row is added up on its own
//   VECTOR            elements per load: channels if they are last, or else columns
//   SKIP              how many columns a window starts past a multiple of VECTOR, in a contiguous tensor
#pragma once

#include "extent.cuh"

using Real = Sum<Element>;
constexpr int LANES = CHANNELS_LAST ? VECTOR : 1;

struct Shape {
  int channels;  // of the tensor that runs belong to
  Divisor multiplier;
  Extent source, target;  // windows come from the source; runs lie in the target
  Extent kernel, padding, dilation;
  Divisor frame_stride, row_stride;
  Divisor row_runs, rows, frames;
  int runs, runs_per_block;
  Divisor across;
  int store_vector;
  Divisor taps;
  int mirrored;  // reverses each kernel
};

struct Run {
  int image, frame, row, column;

  __device__ __forceinline__ Run(const Shape& shape, int index) {
    column = shape.row_runs.split(index) * RUN;
    row = shape.rows.split(index) * STACK;
    frame = VOLUME ? shape.frames.split(index) : 0;
    image = index;
  }
};

// This thread's first channel, and the runs that it takes.
struct Split {
  int channel;
  u32 first, end, step;

  __device__ __forceinline__ Split(const Shape& shape, int channel_group) {
    int place = threadIdx.x, places = blockDim.x;
    channel = channel_group;
    if constexpr (CHANNELS_LAST) {
      channel = (channel_group * shape.across.value + shape.across.split(place)) * LANES;
      shape.across.split(places);
    }
    const u32 start = blockIdx.y * shape.runs_per_block;
    first = start + place, step = places;
    end = channel < shape.channels ? min(u32(shape.runs), start + shape.runs_per_block) : 0;
  }
};

// The maps of one channel of one image.
template <class T>
struct Maps {
  T* start;
  int height, width, pixel_step;

  __device__ __forceinline__ Maps(T* tensor, const Extent& size, int channels, int image, int channel)
      : height(size.height), width(size.width), pixel_step(CHANNELS_LAST ? channels : 1) {
    const i64 pixels = i64(size.frames) * size.height * size.width;
    start = tensor + (CHANNELS_LAST ? image * pixels * channels + channel : (i64(image) * channels + channel) * pixels);
  }

  __device__ __forceinline__ T* at(int frame, int row, int column) const {
    return start + (i64(VOLUME ? frame * height + row : row) * width + column) * pixel_step;
  }
};

// SPAN neighbouring columns of a row, with zeros past its ends, or everywhere unless `inside`.
template <int SPAN, int WIDTH = VECTOR, int SKIPPED = SKIP>
struct Window {
  static constexpr int STEP = CHANNELS_LAST ? 1 : WIDTH;
  static constexpr int LOADS = (SKIPPED + SPAN + STEP - 1) / STEP;
  Bits<Element, WIDTH> loaded[LOADS] = {};

  Window() = default;
  __device__ __forceinline__ Window(const Maps<const Element>& maps, int frame, int row, int column,
                                    bool inside = true) {
    const Element* source = maps.at(frame, row, column - SKIPPED);
    const int width = inside ? maps.width : 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++, source += STEP * maps.pixel_step) {
      if (within(column - SKIPPED + i * STEP, width)) loaded[i] = load<Bits<Element, WIDTH>>(source);
    }
  }

  __device__ __forceinline__ Real operator()(int column, int lane) const {
    return widen(loaded[(SKIPPED + column) / STEP].get(CHANNELS_LAST ? lane : (SKIPPED + column) % STEP));
  }
};

// A thread's view of the weights, of which each of its channels has `per_channel` kernels. Where a warp spans many
// channels, they pass through shared memory, tap by tap with the channels side by side.
struct Weights {
  using Tap = Vector<Real, (LANES * sizeof(Real) > 16 ? 16 / sizeof(Real) : LANES)>;
  static constexpr int PIECES = LANES * sizeof(Real) / sizeof(Tap), PIECE_LANES = LANES / PIECES;
  const Weight* own;
  const Tap* staged;
  int across, direction;

  __device__ __forceinline__ Weights(const Weight* w, const Shape& shape, const Split& split, int per_channel) {
    direction = shape.mirrored ? -1 : 1;
    if (shape.mirrored) w += shape.taps.value - 1;
    own = w + i64(split.channel) * per_channel * shape.taps.value;
    if constexpr (CHANNELS_LAST) {
      across = shape.across.value;
      staged = reinterpret_cast<const Tap*>(shared_memory()) + threadIdx.x % across;
      const int first = blockIdx.x * across * LANES, taps = per_channel * shape.taps.value;
      const int shift = shape.across.shift + (LANES > 4 ? 3 : LANES / 2);
#pragma unroll 4
      for (int index = threadIdx.x; index < taps << shift; index += blockDim.x) {
        const int channel = index & (1 << shift) - 1, tap = index >> shift, lane = channel % LANES;
        const int cell =
            ((tap * PIECES + lane / PIECE_LANES) * across + channel / LANES) * PIECE_LANES + lane % PIECE_LANES;
        if (first + channel < shape.channels) {
          reinterpret_cast<Real*>(shared_memory())[cell] =
              widen(as_element(w[i64(first + channel) * taps + direction * tap]));
        }
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ void read(Real (&to)[LANES], int tap) const {
    if constexpr (CHANNELS_LAST) {
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        const Tap values = load<Tap>(staged + (tap * PIECES + piece) * across);
#pragma unroll
        for (int i = 0; i < PIECE_LANES; i++) to[piece * PIECE_LANES + i] = values.at[i];
      }
    } else {
      to[0] = widen(as_element(own[direction * tap]));
    }
  }
};

// The taps of one axis that land within `size`, when tap t reads position start + t * dilation.
struct TapRange {
  int first = 0, end;

  __device__ __forceinline__ TapRange(int start, int dilation, int taps, int size) : end(taps) {
    if (dilation == 1) {
      first = max(0, -start), end = min(taps, size - start);
    } else {
      if (start < 0) first = (dilation - 1 - start) / dilation;
      end = min(taps, (size - start + dilation - 1) / dilation);
    }
  }
};

// Rounding errors pile up in one long sum of like terms, as when a box filter meets a flat image.
struct EarlierRows {
  Real totals[RUN * LANES] = {};

  __device__ __forceinline__ void take(Real (&sums)[RUN * LANES]) {
#pragma unroll
    for (int i = 0; i < (LONG_SUM ? RUN * LANES : 0); i++) totals[i] += sums[i], sums[i] = 0;
  }

  __device__ __forceinline__ void add_to(Real (&sums)[RUN * LANES]) const {
#pragma unroll
    for (int i = 0; i < (LONG_SUM ? RUN * LANES : 0); i++) sums[i] += totals[i];
  }
};

template <int COUNT>
__device__ __forceinline__ void store_narrowed(Element* target, const Real* values) {
  Bits<Element, COUNT> bits;
  if constexpr (sizeof(Element) == 2 && COUNT > 1) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) bits.words[i / 2] = pack<Element>(values[i], values[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) bits.set(i, narrow<Element>(values[i]));
  }
  store(target, bits);
}

__device__ __forceinline__ void store_run(Element* tensor, const Real (&sums)[RUN * LANES], const Shape& shape,
                                          const Run& run, int channel, int below = 0) {
  const Maps<Element> maps(tensor, shape.target, shape.channels, run.image, channel);
  Element* target = maps.at(run.frame, run.row + below, run.column);
  if constexpr (CHANNELS_LAST) {
#pragma unroll
    for (int j = 0; j < RUN; j++, target += maps.pixel_step) {
      if (run.column + j < maps.width) store_narrowed<LANES>(target, sums + j * LANES);
    }
  } else {
    constexpr int WIDEST = 16 / sizeof(Element) < (RUN & -RUN) ? 16 / sizeof(Element) : RUN & -RUN;
    with_vector<WIDEST>(shape.store_vector, [&](auto vector) {
      constexpr int STEP = decltype(vector)::VALUE;
#pragma unroll
      for (int j = 0; j < RUN; j += STEP) {
        if (run.column + j < maps.width) store_narrowed<STEP>(target + j, sums + j);
      }
    });
  }
}
