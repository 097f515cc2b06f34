// The output, from a window of the values in shared memory. See tiled.cuh for what a block and a thread own.

#include "gather.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    dcnv4_tiled_forward(const Element* __restrict__ value, const Element* __restrict__ offset_mask,
                        Element* __restrict__ output, const __grid_constant__ Shape shape) {
  const Gather tile(shape, value);
  tile.fetch_records(offset_mask);
  for (int round = 0; round < shape.parts.value; round++) {
    tile.stage(round);

    float sums[PIECES][PIECE] = {}, absent = 0;
    tile.site.for_each_point(shape, tile.record(), [&](int, const Point& point) {
      if (!point.inside()) {
        absent += point.absence();
        return;
      }
      const Pair rows = tile.rows(point), columns = tile.columns(point);
      tile.visit(round, rows, columns, [&](int row, int column, int slot, const Piece& piece) {
        const float weight = point.weight * rows.shares[row] * columns.shares[column];
#pragma unroll
        for (int c = 0; c < PIECE; c++) sums[slot][c] += weight * widen(piece.get(c));
      });
    });

#pragma unroll
    for (int first = 0; first < PIECES * PIECE; first += VECTOR) {
      Access result;
#pragma unroll
      for (int word = 0; word < sizeof(Access) / 4; word++) {
        const float* sum = &sums[first / PIECE][first % PIECE + word * 4 / sizeof(Element)];
        if constexpr (sizeof(Element) == 2) result.words[word] = pack<Element>(sum[0] + absent, sum[1] + absent);
        else result.set(word, narrow<Element>(sum[0] + absent));
      }
      const int channel = tile.channel(round, first / PIECE) + first % PIECE;
      if (!tile.repeats && channel < shape.channels)
        store(output + shape.channel_at(tile.site.pixel, tile.site.group) + channel, result);
    }
  }
}
