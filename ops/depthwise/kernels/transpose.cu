// target[n, j, i] = source[n, i, j], which turns either memory format into the other.
//
// A block owns a 64x64 tile, and passes it through shared memory.
// Compile-time settings: ELEMENT.

#include "extent.cuh"

constexpr int SIDE = 64, THREADS = 128, WIDEST_VECTOR = 16 / sizeof(Element);
constexpr int PITCH = SIDE + (sizeof(Element) == 2 ? 2 : 1);  // spreads a column over the banks

struct Shape {
  int rows, columns;
  Divisor row_tiles, column_tiles;
  int source_vector, target_vector;
};

template <int VECTOR>
__device__ __forceinline__ void read_tile(Element* tile, const Element* source, int pitch, int rows, int columns) {
  using Values = Bits<Element, VECTOR>;
  constexpr int ACROSS = SIDE / VECTOR, DOWN = THREADS / ACROSS, IN_FLIGHT = SIDE / DOWN < 16 ? SIDE / DOWN : 16;
  const int column = threadIdx.x % ACROSS * VECTOR;
  if (column >= columns) return;
#pragma unroll 1
  for (int row = threadIdx.x / ACROSS; row < rows; row += IN_FLIGHT * DOWN) {
    Values values[IN_FLIGHT] = {};
    const Element* from = source + i64(row) * pitch + column;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++, from += i64(DOWN) * pitch) {
      if (row + i * DOWN < rows) values[i] = load<Values>(from);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      auto* words = reinterpret_cast<typename Values::Word*>(tile + (row + i * DOWN) * PITCH + column);
#pragma unroll
      for (int k = 0; k < sizeof(Values) / sizeof(*words); k++) words[k] = values[i].words[k];
    }
  }
}

// A thread reads whole words, so of 16-bit elements it takes two columns.
template <int VECTOR>
__device__ __forceinline__ void write_tile(Element* target, const Element* tile, int pitch, int rows, int columns) {
  constexpr int ACROSS = SIDE / VECTOR, DOWN = THREADS / ACROSS, COLUMNS = sizeof(Element) == 2 ? 2 : 1;
  const int row = threadIdx.x % ACROSS * VECTOR;
  if (row >= rows) return;
#pragma unroll 2
  for (int column = threadIdx.x / ACROSS * COLUMNS; column < columns; column += DOWN * COLUMNS) {
    Bits<Element, COLUMNS> words[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) words[i] = load<Bits<Element, COLUMNS>>(tile + (row + i) * PITCH + column);
#pragma unroll
    for (int which = 0; which < COLUMNS; which++) {
      if (column + which < columns) store(target + i64(column + which) * pitch + row, gather(words, which));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose(const Element* __restrict__ source, Element* __restrict__ target, const Shape shape) {
  Element* tile = reinterpret_cast<Element*>(shared_memory());
  int matrix = blockIdx.x;
  const int column = shape.column_tiles.split(matrix) * SIDE;
  const int row = shape.row_tiles.split(matrix) * SIDE;
  const int rows = min(SIDE, shape.rows - row), columns = min(SIDE, shape.columns - column);
  source += (i64(matrix) * shape.rows + row) * shape.columns + column;
  target += (i64(matrix) * shape.columns + column) * shape.rows + row;
  with_vector<WIDEST_VECTOR>(shape.source_vector, [&](auto vector) {
    read_tile<decltype(vector)::VALUE>(tile, source, shape.columns, rows, columns);
  });
  __syncthreads();
  with_vector<WIDEST_VECTOR>(shape.target_vector, [&](auto vector) {
    write_tile<decltype(vector)::VALUE>(target, tile, shape.rows, rows, columns);
  });
}
