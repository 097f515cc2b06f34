// The first kernel of the forward pass: each split's mean and sum of squared deviations. See strip.cuh.

#include "strip.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    norm_statistics(const Element* __restrict__ input, float* __restrict__ splits, const Shape shape) {
  const Place place(shape);
  auto read = [&](int row) { return load<Piece>(input + place.at(row)); };
  const Piece first = read(place.first_row);
  Floats pivot;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) pivot.at[c] = widen(first.get(c));

  Pair sums = {};
  place.for_rows<16 / sizeof(Element), false>(read, [&](int, const Piece& piece) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const float difference = widen(piece.get(c)) - pivot.at[c];
      sums.first.at[c] += difference;
      sums.second.at[c] += difference * difference;
    }
  });
  sums = sum_over_slots(sums);
  if (place.speaks_for_block()) place.set_pair(splits, blockIdx.y, centred(sums, pivot, shape.rows_of(blockIdx.y)));
}
