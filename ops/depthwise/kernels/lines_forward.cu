// The forward pass and the input gradient of lines.cuh. A warp takes one item at a time, as the M side of the MMA. The
// K side is two tiles of an input row, or one where the band meets only that.
//
// Shared memory: the tap table, each warp's item on its way out, one or two boxes.

#include "lines.cuh"

// An operand register holds the taps of two neighbouring input columns, so the table has every such pair of each band.
constexpr int TABLE_START = CORNER + 8 * FIRST_DIAGONAL - 7 * COLUMN_STRIDE;
constexpr int TABLE_PITCH = 8 * (LAST_DIAGONAL - FIRST_DIAGONAL) + 7 * COLUMN_STRIDE + 6 * COLUMN_SPREAD + 1;
constexpr int TABLE_BYTES = 16 * ceil_div(BANDS * TABLE_PITCH, 4);
constexpr int UNIT_BYTES = 16 * (TILES | 1), ITEM_BYTES = 16 * (UNIT_BYTES + 16);

struct Shape {
  Boxes boxes;
  int mirrored;
};

struct alignas(16) Target {
  i64 at;
  int columns;  // that the output has from there on
};

using Sums = float[TILES][4];

__device__ __forceinline__ void fill_table(const Weight* w, bool mirrored) {
  constexpr int KERNEL_TAPS = FRAME_KERNEL * ROW_KERNEL * COLUMN_KERNEL;
  w += i64(blockIdx.x) * KERNEL_TAPS;
  const auto read = [&](u32 index) {
    const int band = index / TABLE_PITCH;
    Vector<Weight, 2> pair = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 offset = TABLE_START + index % TABLE_PITCH + i * COLUMN_SPREAD;
      const int column = band % SEGMENTS * TAPS + offset / COLUMN_DILATION;
      const int tap = band / SEGMENTS * COLUMN_KERNEL + column;
      if (offset <= SPAN && offset % COLUMN_DILATION == 0 && column < COLUMN_KERNEL)
        pair.at[i] = w[mirrored ? KERNEL_TAPS - 1 - tap : tap];
    }
    return pair;
  };
  constexpr int ENTRIES = BANDS * TABLE_PITCH, IN_FLIGHT = ENTRIES < 1280 ? ceil_div(ENTRIES, 128) : 10;
  for_reads<IN_FLIGHT>(threadIdx.x, ENTRIES, blockDim.x, read, [](int index, const Vector<Weight, 2>& pair) {
    store(shared_memory() + 4 * index, Vector<Element, 2>{as_element(pair.at[0]), as_element(pair.at[1])});
  });
}

// `line` and `entries` are this lane's places in the input and in the band's table.
__device__ __forceinline__ void multiply_band(Sums& sums, const char* line, u32 entries) {
  u32 x[IN_PAIRS][4];
#pragma unroll
  for (int pair = 0; pair < IN_TILES / 2; pair++) load_matrices<4>(x[pair], line + 32 * pair);
  if constexpr (IN_TILES % 2) load_matrices<2>(x[IN_PAIRS - 1], line + 16 * (IN_TILES - 1));
#pragma unroll
  for (int diagonal = FIRST_DIAGONAL - COLUMN_SPREAD; diagonal <= LAST_DIAGONAL; diagonal++) {
    bool is_met = false;
#pragma unroll
    for (int out = 0; out < TILES; out++) is_met |= pair_on(diagonal, out) >= 0;
    const bool has_first = is_met && diagonal >= FIRST_DIAGONAL;
    const bool has_second = is_met && diagonal + COLUMN_SPREAD <= LAST_DIAGONAL;
    const u32 first = has_first ? load_shared(entries + 32 * (diagonal - FIRST_DIAGONAL)) : 0;
    const u32 second = has_second ? load_shared(entries + 32 * (diagonal + COLUMN_SPREAD - FIRST_DIAGONAL)) : 0;
#pragma unroll
    for (int out = 0; out < TILES; out++) {
      const int pair = pair_on(diagonal, out);
      if (pair < 0) continue;
      const u32* const a = x[pair];
      const bool takes_second = has_second && 2 * pair + 1 < IN_TILES;
      if (has_first && takes_second) mma_k16<Element>(sums[out], a[0], a[1], a[2], a[3], first, second);
      else if (has_first) mma_k8<Element>(sums[out], a[0], a[1], first);
      else if (takes_second) mma_k8<Element>(sums[out], a[2], a[3], second);
    }
  }
}

__device__ __forceinline__ void multiply_item(Sums& sums, const Side& in, const char* unit, int frame_phase,
                                              int row_phase) {
  const int lane = threadIdx.x % 32;
  const u32 entries =
      shared_address(shared_memory()) + 4 * (COLUMN_SPREAD * 2 * (lane % 4) + COLUMN_STRIDE * (7 - lane / 4));
#pragma unroll 1
  for (u32 q = Frames::tap(frame_phase, 0); q < FRAME_KERNEL; q += FRAME_SPREAD) {
    const char* const frame = unit + Frames::reach(frame_phase, q) * in.frame_bytes;
#pragma unroll(Rows::PHASE_TAPS * IN_TILES <= 96 ? Rows::PHASE_TAPS : 4)
    for (int nth = 0; nth < Rows::PHASE_TAPS; nth++) {
      const u32 r = Rows::tap(row_phase, nth);
      if (ROW_SPREAD > 1 && r >= ROW_KERNEL) break;
      const char* const line = frame + row_offset<ROW_STRIDE>(in, Rows::reach(row_phase, r));
#pragma unroll 1
      for (int segment = 0; segment < SEGMENTS; segment++) {
        const int band = (q * ROW_KERNEL + r) * SEGMENTS + segment;
        multiply_band(sums, line + segment * SEGMENT_BYTES, entries + 4 * TABLE_PITCH * band);
      }
    }
  }
}

// The aligned vectors within each unit, and then the elements before and after them.
__device__ __forceinline__ void store_unaligned(Element* y, const char* item) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (u32 first = 0; first < 16 * TILES; first += 32) {
    const u32 unit = (first + lane) / TILES, tile = (first + lane) % TILES;
    if (TILES % 2 && unit >= 16) break;
    const Target target = load<Target>(item + 16 * (UNIT_BYTES + unit));
    const char* const cell = item + unit * UNIT_BYTES + 16 * tile;
    const int head = -target.at & 7, column = head + 8 * tile;
    const Octet values = shifted(load<Octet>(cell), load<Octet>(cell + 16), head);
    if (column + 8 <= min(target.columns, 8 * TILES)) store(y + target.at + column, values);
  }
  // Neighbouring lanes take those of one end, which then leave as one write.
#pragma unroll 4
  for (int unit = lane / 16; unit < 16; unit += 2) {
    const Target target = load<Target>(item + 16 * (UNIT_BYTES + unit));
    const int columns = max(0, min(target.columns, 8 * TILES)), head = min(int(-target.at & 7), columns);
    const int column = (lane & 8 ? columns - (columns - head & 7) : 0) + lane % 8;
    if (column < (lane & 8 ? columns : head))
      y[target.at + column] = load<Element>(item + unit * UNIT_BYTES + 2 * column);
  }
}

// Through shared memory, so that neighbouring lanes write neighbouring vectors. Lane i < 16 has the target of unit i.
__device__ __forceinline__ void store_item(Element* y, const Sums& sums, const Target& own, int vector) {
  const int lane = threadIdx.x % 32;
  char* const item = shared_memory() + TABLE_BYTES + threadIdx.x / 32 * ITEM_BYTES;
  __syncwarp();
  if (lane < 16) store(item + 16 * (UNIT_BYTES + lane), own);
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) {
    const float* const pair = sums[i / 2] + i % 2 * 2;
    store(item + (i % 2 * 8 + lane / 4) * UNIT_BYTES + i / 2 * 16 + lane % 4 * 4, pack<Element>(pair[0], pair[1]));
  }
  __syncwarp();
  if (vector == 1) return store_unaligned(y, item);
  with_vector<4>(vector / 2, [&](auto pairs) {
    constexpr u32 VECTOR = 2 * decltype(pairs)::VALUE, PER_UNIT = 8 * TILES / VECTOR;
#pragma unroll 4
    for (u32 first = 0; first < 16 * PER_UNIT; first += 32) {
      const u32 unit = (first + lane) / PER_UNIT;
      const int column = (first + lane) % PER_UNIT * VECTOR;
      if (PER_UNIT % 2 && unit >= 16) break;
      const Target target = load<Target>(item + 16 * (UNIT_BYTES + unit));
      const auto values = load<Bits<Element, VECTOR>>(item + unit * UNIT_BYTES + 2 * column);
      if (column < target.columns) store(y + target.at + column, values);
    }
  });
}

extern "C" __global__ void __launch_bounds__(256, 2)
    lines_forward(const Element* __restrict__ x, const Weight* __restrict__ w, const Weight* __restrict__ bias,
                  Element* __restrict__ y, const Shape shape) {
  const Boxes& boxes = shape.boxes;
  const Extent& size = boxes.out.size;
  const int lane = threadIdx.x % 32;
  const float shift = bias ? widen(as_element(bias[blockIdx.x])) : 0;
  char* const buffers = shared_memory() + TABLE_BYTES + blockDim.x / 32 * ITEM_BYTES;
  const auto load_box = [&](int step, int buffer) {
    const Position origin = input_origin(box_at(boxes, box_in_split(step)));
    stage<true>(buffers + buffer * boxes.buffer_bytes, x, boxes, boxes.in, origin);
  };
  const auto prepare = [&] { fill_table(w, shape.mirrored); };
  pipeline(boxes_in_split(boxes.count), boxes.lookahead, load_box, prepare, [&](int step, int buffer) {
    const Position box = box_at(boxes, box_in_split(step));
    align<true>(buffers + buffer * boxes.buffer_bytes, boxes, boxes.in, input_origin(box));
#pragma unroll 1
    for (int first = threadIdx.x / 32 * 16; first < boxes.units; first += blockDim.x / 2) {
      const Position unit = unit_at(boxes, first + lane % 16);
      const char* const input = buffers + buffer * boxes.buffer_bytes + input_offset(boxes.in, unit) + (lane & 16);
      const int image = box.image + unit.image, column = (box.chunk + unit.chunk) * 8 * TILES;
#pragma unroll 1
      for (u32 phase = 0; phase < FRAME_SPREAD * ROW_SPREAD; phase++) {
        Sums sums;
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) sums[i / 4][i % 4] = shift;
        multiply_item(sums, boxes.in, input, phase / ROW_SPREAD, phase % ROW_SPREAD);
        const int frame = (box.frame + unit.frame) * FRAME_SPREAD + phase / ROW_SPREAD;
        const int row = (box.row + unit.row) * ROW_SPREAD + phase % ROW_SPREAD;
        const bool exists =
            first + lane < boxes.units && image < boxes.batch && frame < size.frames && row < size.height;
        const Target target = {row_start(boxes, size, image, frame, row) + column, exists ? size.width - column : 0};
        store_item(y, sums, target, boxes.out.vector);
      }
    }
  });
}
