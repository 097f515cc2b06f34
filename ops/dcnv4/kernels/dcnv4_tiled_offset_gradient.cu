// The gradient of the offsets and weights, from a window of the values in shared memory. It takes the place of the
// records in the sheet, which warps then write out in runs. With several rounds, running sums follow the sheet.
// See tiled.cuh for what a block and a thread own.

#include "gather.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    dcnv4_tiled_offset_gradient(const Element* __restrict__ grad_output, const Element* __restrict__ value,
                                const Element* __restrict__ offset_mask, Element* __restrict__ gradient,
                                const __grid_constant__ Shape shape) {
  const Gather tile(shape, value, blockIdx.x);
  const Site& site = tile.site;
  tile.fetch_records(offset_mask);
  for (int round = 0; round < shape.parts.value; round++) {
    Piece packed[PIECES];
#pragma unroll
    for (int slot = 0; slot < PIECES; slot++)
      packed[slot] = tile.load_piece(grad_output + shape.channel_at(site.pixel, site.group), tile.channel(round, slot));
    if (round) __syncthreads();
    tile.stage(round);
    if (tile.warp_repeats) continue;

    float upstream[PIECES][PIECE];
#pragma unroll
    for (int c = 0; c < PIECES * PIECE; c++) upstream[c / PIECE][c % PIECE] = widen(packed[c / PIECE].get(c % PIECE));

    const auto add_to = [&](float (&dots)[4]) {
      return [&](int corner, int slot, const Piece& piece) {
#pragma unroll
        for (int c = 0; c < PIECE; c++) dots[corner] += upstream[slot][c] * widen(piece.get(c));
      };
    };
    const auto finish = [&](int k, Slopes slopes) {
      Slopes& running = reinterpret_cast<Slopes*>(tile.spare())[k * blockDim.x + threadIdx.x];
      if (round) slopes.x += running.x, slopes.y += running.y, slopes.weight += running.weight;
      if (round + 1 < shape.parts.value) running = slopes;
      else slopes.write(tile.record(), k);
    };
    const auto near = [&](int k, const Near& point) {
      float dots[4] = {};
      tile.visit(point, add_to(dots));
      Slopes slopes(shape.scale * point.weight, point.rows.coeffs, point.columns.coeffs, dots);
      if (point.columns.swapped) slopes.x = -slopes.x;
      if (point.rows.swapped) slopes.y = -slopes.y;
      finish(k, slopes);
    };
    const PointSet far = tile.for_each_near<1>(near, [&](int k) {
      if (round + 1 == shape.parts.value) Slopes(0).write(tile.record(), k);
    });
    tile.for_each_of(far, [&](int k, const Point& point) {
      if (!point.inside()) return finish(k, Slopes(point.absence()));
      float dots[4] = {};
      tile.visit(point, round, add_to(dots));
      finish(k, Slopes(shape, point, dots));
    });
  }
  if (tile.warp_repeats) return;

  __syncwarp();
  tile.for_each_in_records<Element, RECORD>(gradient + site.group * RECORD, tile.lead(), tile.repeats ? -1 : site.pixel,
                                            [](char* from, Element* to, bool wanted) {
                                              const Element element = load<Element>(from);
                                              if (wanted) *to = element;
                                            });
  if (!tile.repeats) clear_padding(gradient, shape, site);
}
