// The gradient of the offsets and weights, from a window of the values in shared memory. It takes the place of the
// records in the sheet, which warps then write out in runs. With several rounds, running sums follow the sheet.
// See tiled.cuh for what a block and a thread own.

#include "gather.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    dcnv4_tiled_offset_gradient(const Element* __restrict__ grad_output, const Element* __restrict__ value,
                                const Element* __restrict__ offset_mask, Element* __restrict__ gradient,
                                const __grid_constant__ Shape shape) {
  const Gather tile(shape, value);
  const Site& site = tile.site;
  tile.fetch_records(offset_mask);
  for (int round = 0; round < shape.parts.value; round++) {
    Piece packed[PIECES];
#pragma unroll
    for (int slot = 0; slot < PIECES; slot++)
      packed[slot] = tile.load_piece(grad_output + shape.channel_at(site.pixel, site.group), tile.channel(round, slot));
    tile.stage(round);

    float upstream[PIECES][PIECE];
#pragma unroll
    for (int c = 0; c < PIECES * PIECE; c++) upstream[c / PIECE][c % PIECE] = widen(packed[c / PIECE].get(c % PIECE));

    site.for_each_point(shape, tile.record(), [&](int k, const Point& point) {
      Slopes slopes(0);
      if (point.inside()) {
        const Pair rows = tile.rows(point), columns = tile.columns(point);
        float dots[2][2] = {};
        tile.visit(round, rows, columns, [&](int row, int column, int slot, const Piece& piece) {
#pragma unroll
          for (int c = 0; c < PIECE; c++) dots[row][column] += upstream[slot][c] * widen(piece.get(c));
        });
        slopes = Slopes(shape.scale * point.weight, rows.shares, columns.shares, dots);
        if (columns.swapped) slopes.x = -slopes.x;
        if (rows.swapped) slopes.y = -slopes.y;
      } else {
        slopes = Slopes(point.absence());
      }
      Slopes& running = reinterpret_cast<Slopes*>(tile.spare())[k * blockDim.x + threadIdx.x];
      if (round) slopes.x += running.x, slopes.y += running.y, slopes.weight += running.weight;
      if (round + 1 < shape.parts.value) running = slopes;
      else slopes.write(tile.record(), k);
    });
  }

  __syncwarp();
  tile.for_each_in_records<Element, RECORD>(gradient + site.group * RECORD, tile.lead(),
                                            [](char* from, Element* to) { *to = load<Element>(from); });
  clear_padding(gradient, shape, site);
}
