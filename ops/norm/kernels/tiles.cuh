// What the kernels that normalise each channel share. With one input for each branch b,
//
//   sum    = keep[sample] * (shift + sum over b of (input[b] - mean[b]) * scale[b]) + residual
//   output = activation(sum)
//
// where the coefficients belong to a channel and a segment: the whole batch, or one sample.
//
// A thread moves tiles of COLUMNS channels by PIXELS neighbouring pixels, so inputs may be planar (contiguous) while
// the output is channels-last. A block owns a strip of channels in one split of a segment's tiles. Sums over a segment
// take two kernels: the first writes a record for each split, and each block of the second adds those up for itself,
// in a fixed order.
//
// Settings: ELEMENT (of inputs), OUTPUT (of the output, the residual and `keep`), PARAMETER, PLANAR_INPUT,
// PLANAR_OUTPUT, COLUMNS, PIXELS, BRANCHES, THREADS, BLOCKS (that fit a multiprocessor), AHEAD (tiles in flight).
#pragma once

#include <arithmetic.cuh>

using Input = ELEMENT;
using Output = OUTPUT;
using Parameter = PARAMETER;

// EACH(const Input* input) is a parameter for each branch, and EACH(input) lists them.
#define EACH_1(name) name##0
#define EACH_2(name) EACH_1(name), name##1
#define EACH_3(name) EACH_2(name), name##2
#define EACH_4(name) EACH_3(name), name##3
#define EACH_5(name) EACH_4(name), name##4
#define EACH_6(name) EACH_5(name), name##5
#define JOINED(first, second) first##second
#define EACH_OF(count) JOINED(EACH_, count)
#define EACH(name) EACH_OF(BRANCHES)(name)

// Where the means and deviations come from.
enum Source { SPLITS, RANKS, RUNNING, TABLE };

struct Shape {
  int channels, pixels;  // of a sample
  Divisor sample_tiles;
  Divisor lanes, width;    // threads and channels across a strip
  Divisor strips, splits;  // the splits of one segment
  int slots, parts;        // threads that take turns at the tiles of a lane, and at the sums of a channel
  int segment_tiles, split_tiles;
  int records, source;
  float eps, momentum;  // a negative momentum averages over all batches
};

// Statistics are recorded as the means and then the spreads of each branch, and last the count.
__device__ __forceinline__ i64 statistic_at(const Shape& shape, int record, int row) {
  return record * (2LL * BRANCHES * shape.channels + 1) + i64(row) * shape.channels;
}

struct Place {
  const Shape& shape;
  int record, segment, first, tiles;  // of the block
  int slot, lane, column;             // of the thread among the tiles
  int part, offset, channel;          // of the thread in sums and coefficients, where it has one channel
  bool opens_segment, has_tiles;

  __device__ __forceinline__ explicit Place(const Shape& shape) : shape(shape) {
    record = blockIdx.x;
    const int start = shape.strips.split(record) * shape.width.value;
    segment = record;
    const int done = shape.splits.split(segment) * shape.split_tiles;
    opens_segment = record == segment * shape.splits.value;
    first = segment * shape.segment_tiles + done;
    tiles = min(shape.split_tiles, shape.segment_tiles - done);
    slot = part = threadIdx.x;
    lane = shape.lanes.split(slot);
    offset = shape.width.split(part);
    column = start + lane * COLUMNS, channel = start + offset;
    has_tiles = slot < min(shape.slots, tiles) && column < shape.channels;
  }

  __device__ __forceinline__ bool has_part() const { return part < shape.parts && channel < shape.channels; }
  __device__ __forceinline__ bool has_channel() const { return part == 0 && channel < shape.channels; }

  template <bool PLANAR>
  __device__ __forceinline__ i64 at(int tile, int column) const {
    if constexpr (!PLANAR) return i64(tile * PIXELS) * shape.channels + column;
    const int pixel = shape.sample_tiles.split(tile) * PIXELS;
    return (i64(tile) * shape.channels + column) * shape.pixels + pixel;
  }

  __device__ __forceinline__ float keep_of(const Output* keep, int tile) const {
    if (!keep) return 1;
    shape.sample_tiles.split(tile);
    return widen(keep[tile]);
  }

  // Calls `use(tile, read(tile))` for the thread's tiles. All threads call `prepare` while the first reads are in
  // flight. A second kernel goes BACKWARDS, to start on what the first left in the L2 cache.
  template <bool BACKWARDS, class Read, class Prepare, class Use>
  __device__ __forceinline__ void for_tiles(Read read, Prepare prepare, Use use) const {
    const auto tile = [&](int index) { return first + (BACKWARDS ? tiles - 1 - index : index); };
    decltype(read(0)) held[AHEAD];
    const auto fetch = [&](int index) {
#pragma unroll
      for (int i = 0; i < AHEAD; i++) held[i] = read(tile(min(index + i * shape.slots, tiles - 1)));
    };
    if (has_tiles) fetch(slot);
    prepare();
    if (!has_tiles) return;
#pragma unroll 1
    for (int index = slot;;) {
#pragma unroll
      for (int i = 0; i < AHEAD; i++)
        if (index + i * shape.slots < tiles) use(tile(index + i * shape.slots), held[i]);
      if ((index += AHEAD * shape.slots) >= tiles) return;
      fetch(index);
    }
  }
};

using Values = float[COLUMNS][PIXELS];

#define FOR_VALUES(c, p) \
  _Pragma("unroll") for (int c = 0; c < COLUMNS; c++) _Pragma("unroll") for (int p = 0; p < PIXELS; p++)

template <class T, bool PLANAR>
struct Tile {
  static constexpr int LINES = PLANAR ? COLUMNS : PIXELS, LENGTH = PLANAR ? PIXELS : COLUMNS;
  Bits<T, LENGTH> lines[LINES];

  __device__ __forceinline__ void read(const Place& place, const T* tensor, int tile) {
    tensor += place.at<PLANAR>(tile, place.column);
#pragma unroll
    for (int line = 0; line < LINES; line++) lines[line] = load<Bits<T, LENGTH>>(tensor + line * pitch(place));
  }

  __device__ __forceinline__ float operator()(int c, int p) const {
    return widen(PLANAR ? lines[c].get(p) : lines[p].get(c));
  }

  static __device__ __forceinline__ void write(const Place& place, T* tensor, int tile, const Values& values) {
    tensor += place.at<PLANAR>(tile, place.column);
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      store(tensor + line * pitch(place),
            rounded<T, LENGTH>([&](int i) { return PLANAR ? values[line][i] : values[i][line]; }));
    }
  }

  static __device__ __forceinline__ i64 pitch(const Place& place) {
    return PLANAR ? place.shape.pixels : place.shape.channels;
  }
};

using InputTile = Tile<Input, PLANAR_INPUT>;
using OutputTile = Tile<Output, PLANAR_OUTPUT>;

// Shared memory: the coefficients, the sums of each part, the sums of each slot.
constexpr int COEFFICIENTS = 1 + 4 * BRANCHES, MOST_SUMS = 1 + 2 * BRANCHES;

__device__ __forceinline__ float* part_sums(const Shape& shape) {
  return reinterpret_cast<float*>(shared_memory()) + COEFFICIENTS * shape.width.value;
}

// Gives each thread that `has_channel` the sums over all parts. Once per kernel.
template <int COUNT>
__device__ __forceinline__ void sum_over_parts(const Place& place, float (&sums)[COUNT]) {
  float* const table = part_sums(place.shape) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < COUNT; i++) table[i * THREADS] = sums[i];
  __syncthreads();
  if (!place.has_channel()) return;
#pragma unroll 4
  for (int part = 1; part < place.shape.parts; part++) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] += table[i * THREADS + part * place.shape.width.value];
  }
}

// The same, from what each thread has summed over its tiles.
template <int COUNT>
__device__ __forceinline__ void sum_over_slots(const Place& place, const float (&own)[COUNT][COLUMNS],
                                               float (&sums)[COUNT]) {
  float* const table = part_sums(place.shape) + MOST_SUMS * THREADS;
  constexpr int PIECE = COLUMNS < 4 ? COLUMNS : 4;
#pragma unroll
  for (int i = 0; i < COUNT * COLUMNS; i += PIECE) {
    Vector<float, PIECE> piece;
#pragma unroll
    for (int c = 0; c < PIECE; c++) piece.at[c] = own[i / COLUMNS][i % COLUMNS + c];
    store(table + (i / COLUMNS * THREADS + threadIdx.x) * COLUMNS + i % COLUMNS, piece);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT; i++) sums[i] = 0;
#pragma unroll 4
  for (int slot = place.part; place.has_part() && slot < place.shape.slots; slot += place.shape.parts) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      sums[i] += table[i * THREADS * COLUMNS + slot * place.shape.width.value + place.offset];
  }
  sum_over_parts(place, sums);
}
