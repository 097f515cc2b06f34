// Shuffles a head's output (2N, 2 * TAPS + 1, 2, 2, H/2, W/2) into `taps` (2N, 2 * TAPS, H, W) and `votes` (2N, H, W).
// Each filter's middle tap also gets what the filter lacks to a sum of one. A position is two neighbours in a row.

#include "positions.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    unpack_filters(f32* __restrict__ taps, f32* __restrict__ votes, const Element* __restrict__ planes,
                   const Shape shape) {
  const Position p(shape);
  if (p.index >= shape.count) return;
  const int half_width = shape.width.value;
  const i64 quarter = shape.height.value / 2 * half_width, plane = 4 * quarter;
  const Element* source = planes + i64(p.sample) * (2 * TAPS + 1) * plane + p.y % 2 * 2 * quarter;
  source += p.y / 2 * half_width + p.x;

  Vector<f32, 2> values[2 * TAPS + 1];
#pragma unroll
  for (int i = 0; i <= 2 * TAPS; i++) values[i] = {{widen(source[i * plane]), widen(source[i * plane + quarter])}};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    Vector<f32, 2>* filter = values + i / 2 * TAPS;
    f32 sum = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) sum += filter[tap].at[i % 2];
    filter[TAPS / 2].at[i % 2] += 1 - sum;
  }

  f32* target = taps + i64(p.sample) * 2 * TAPS * plane + 2 * (p.y * half_width + p.x);
#pragma unroll
  for (int i = 0; i < 2 * TAPS; i++) store(target + i * plane, values[i]);
  store(votes + 2 * i64(p.index), values[2 * TAPS]);
}
