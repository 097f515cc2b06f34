// The output, from a window of the values in shared memory. See tiled.cuh for what a block and a thread own.
// Each round has a block of its own.

#include "gather.cuh"

template <class T = Element>
__device__ __forceinline__ Piece narrowed(const float (&sums)[PIECE]) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (sizeof(T) == 2) piece.words[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
    else piece.words[i] = __float_as_uint(sums[i]);
  }
  return piece;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    dcnv4_tiled_forward(const Element* __restrict__ value, const Element* __restrict__ offset_mask,
                        Element* __restrict__ output, const __grid_constant__ Shape shape) {
  int block = blockIdx.x;
  const int round = shape.parts.split(block);
  const Gather tile(shape, value, block);
  tile.fetch_records(offset_mask);
  tile.stage(round);
  if (tile.warp_repeats) return;

  float sums[PIECES][PIECE] = {};
  const auto add_to_sums = [&](const auto& point) {
    return [&](int corner, int slot, const Piece& piece) {
#pragma unroll
      for (int c = 0; c < PIECE; c++) sums[slot][c] += point.coeff(corner) * widen(piece.get(c));
    };
  };
  const PointSet far =
      tile.for_each_near<3>([&](int, const Near& point) { tile.visit(point, add_to_sums(point)); }, [](int) {});
  tile.for_each_of(far, [&](int, const Point& point) {
    if (point.inside()) return tile.visit(point, round, add_to_sums(point));
#pragma unroll
    for (int c = 0; c < PIECES * PIECE; c++) sums[c / PIECE][c % PIECE] += point.absence();
  });

  const auto write = [&](int pixel, int slot, const Piece& piece) {
    const u32 channel = tile.channel(round, slot);
    Element* target = advance(output + tile.site.group * shape.channels + channel, pixel, tile.pitch());
#pragma unroll
    for (int first = 0; first < PIECE; first += VECTOR) {
      Access part;
#pragma unroll
      for (int i = 0; i < sizeof(Access) / 4; i++) part.words[i] = piece.words[first * sizeof(Element) / 4 + i];
      if (pixel >= 0 && channel + first < shape.channels) store(target + first, part);
    }
  };
  const int pixel = tile.repeats ? -1 : tile.site.pixel, lane = threadIdx.x % 32;
  const int even_pixel = shuffle(pixel, lane & ~1), odd_pixel = shuffle(pixel, lane | 1);
#pragma unroll
  for (int slot = 0; slot < PIECES; slot += 2) {
    const Piece own = narrowed(sums[slot]);
    if (slot + 1 == PIECES) {
      write(pixel, slot, own);
    } else {
      // Two lanes trade a piece, so that each store fills whole sectors.
      const Piece given = narrowed(sums[slot + 1]);
      Piece of_even, of_odd;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 taken = shuffle(given.words[i], lane ^ 1);
        of_even.words[i] = lane % 2 ? taken : own.words[i], of_odd.words[i] = lane % 2 ? own.words[i] : taken;
      }
      write(even_pixel, slot, of_even);
      write(odd_pixel, slot, of_odd);
    }
  }
}
