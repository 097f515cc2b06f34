// Reads both frames of a pair (2N, 3, H, W) at offsets of half their size (2N, 2, H/2, W/2), and compares them.
// `view` is (N, H, W, 8): their sum - 1, their difference * 8, whose offset leaves the frame, and the time - 0.5.
// `aligned` has the shape of `pairs`. Setting: TAPS, 2 or 4 each way.

#include "positions.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    warp_frames(f32* __restrict__ aligned, Element* __restrict__ view, const f32* __restrict__ pairs,
                const f32* __restrict__ offsets, const f32* __restrict__ time, const Shape shape) {
  const Position p(shape);
  if (p.index >= shape.count) return;
  const int height = shape.height.value, width = shape.width.value;
  const i64 plane = height * width;
  const Taps<2> offset_rows(0.5f * p.y - 0.25f, height / 2), offset_columns(0.5f * p.x - 0.25f, width / 2);

  f32 colours[2][3], lost[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const i64 frame = 2 * p.sample + side;
    const f32* own = offsets + frame * (plane / 2);
    const f32 x = p.x + 2 * interpolate(own, width / 2, offset_rows, offset_columns);
    const f32 y = p.y + 2 * interpolate(own + plane / 4, width / 2, offset_rows, offset_columns);
    const Taps<TAPS> rows(y, height), columns(x, width);
    lost[side] = is_outside(y, x, height, width);
#pragma unroll
    for (int c = 0; c < 3; c++) {
      colours[side][c] = interpolate(pairs + (3 * frame + c) * plane, width, rows, columns);
      aligned[(3 * frame + c) * plane + p.y * width + p.x] = colours[side][c];
    }
  }

  f32 values[8];
#pragma unroll
  for (int c = 0; c < 3; c++) {
    values[c] = colours[0][c] + colours[1][c] - 1;
    values[3 + c] = 8 * (colours[1][c] - colours[0][c]);
  }
  values[6] = lost[1] - lost[0];
  values[7] = time[p.sample] - 0.5f;
#pragma unroll
  for (int c = 0; c < 8; c += PACK)
    store(view + i64(p.index) * 8 + c, rounded<Element, PACK>([&](int i) { return values[c + i]; }));
}
