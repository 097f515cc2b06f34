// Reads the features of a pair's frames (2N, H, W, CHANNELS) bilinearly at their offsets (2N, 2, H, W).
// `warped` is (N, H, W, 2 * CHANNELS), the first frame's before the second's.
// Unless null, `unit` (2N, H, W, CHANNELS) gets them at unit length, and `outside` (2N, H, W) whether an offset leaves.

#include "positions.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    warp_features(Element* __restrict__ warped, Element* __restrict__ unit, f32* __restrict__ outside,
                  const Element* __restrict__ features, const f32* __restrict__ offsets, const Shape shape) {
  const Position p(shape);
  if (p.index >= shape.count) return;
  const int height = shape.height.value, width = shape.width.value, cell = p.y * width + p.x;
  const i64 plane = height * width;
  const f32 x = p.x + offsets[2 * p.sample * plane + cell], y = p.y + offsets[(2 * p.sample + 1) * plane + cell];
  const Taps<2> rows(y, height), columns(x, width);

  f32 values[CHANNELS] = {};
#pragma unroll
  for (int corner = 0; corner < 4; corner++) {
    const int read = rows.at[corner / 2] * width + columns.at[corner % 2];
    const Element* source = features + (p.sample * plane + read) * CHANNELS;
    const f32 weight = rows.weight[corner / 2] * columns.weight[corner % 2];
#pragma unroll
    for (int c = 0; c < CHANNELS; c += PACK) {
      const Pack pack = load<Pack>(source + c);
#pragma unroll
      for (int i = 0; i < PACK; i++) values[c + i] += weight * widen(pack.get(i));
    }
  }

  auto write = [&](Element* target, f32 scale) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c += PACK)
      store(target + c, rounded<Element, PACK>([&](int i) { return scale * values[c + i]; }));
  };
  write(warped + (2 * (p.sample / 2 * plane + cell) + p.sample % 2) * CHANNELS, 1);
  if (!unit) return;
  f32 squares = 0;
#pragma unroll
  for (int c = 0; c < CHANNELS; c++) squares += values[c] * values[c];
  write(unit + i64(p.index) * CHANNELS, 1 / max(sqrtf(squares), 1e-3f));
  outside[p.index] = is_outside(y, x, height, width);
}
