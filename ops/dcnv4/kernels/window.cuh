// Finding a point's neighbours in a window of the input in shared memory.
//
// The window is made of quads of 2x2 pixels. A plane of a quad has 32 bytes of each pixel, and so covers every bank
// once. Wherever a point lies, its four neighbours take the four places of a quad. Lanes visit them by place, each in
// an order of its own, so random offsets cause no bank conflicts.
#pragma once

#include "sampling.cuh"

// Floats around this one are 1 apart, so adding it rounds to a whole number, which the sum's low bits then hold.
constexpr float WHOLE = 0x1.8p23f;

// A point's two neighbours on one axis, in the order in which a lane visits them.
struct Pair {
  u32 bytes[2];  // a neighbour's address is the sum of its row's and its column's
  float coeffs[2];
  bool swapped;
  bool near;     // surely inside, and both are in the window
  bool outside;  // surely not inside
  bool lost;
};

// One axis of the window, as one lane sees it. It counts pixels so that the lane visits the even neighbour first.
struct Ruler {
  int centre, start;
  u32 pitch, first_parity, bases[2];
  float zero;                       // WHOLE plus the count of the centre
  float window_middle, map_middle;  // from the centre
  float window_radius;

  // The window starts at pixel `start`. Quads are 2 * `pitch` bytes apart, and their two pixels `odd_bytes`.
  __device__ __forceinline__ Ruler(const Axis& axis, int centre, int start, u32 first_parity, u32 base, u32 pitch,
                                   u32 odd_bytes)
      : centre(centre), start(start), pitch(pitch), first_parity(first_parity) {
    base -= __float_as_uint(WHOLE) * pitch;
    bases[0] = kept(base + first_parity * odd_bytes);
    bases[1] = kept(base + (first_parity ? 2 * pitch : odd_bytes));
    zero = kept(WHOLE + (centre - start - int(first_parity)));
    window_radius = 0.5f * min(axis.window - 1, axis.input - start);
    window_middle = kept(start - centre + window_radius);
    map_middle = kept(0.5f * (axis.input - 1) - centre);
  }

  __device__ __forceinline__ Pair pair(const Shape& shape, const Axis& axis, int step, float offset) const {
    Pair pair;
    u32 floor;
    float fraction;
    if constexpr (ONE_ROUNDING) {
      // As Coordinate does it, in half the instructions. Points right on a limit are neither near nor outside.
      const float displacement = __fmaf_rd(shape.scale, offset, shape.scale * (step * axis.dilation - axis.middle));
      const float whole = __fadd_rd(displacement, zero);
      floor = __float_as_uint(whole), fraction = displacement - (whole - zero);
      pair.near = fabsf(displacement - window_middle) < window_radius;
      pair.outside = fabsf(displacement - map_middle) > 0.5f * (axis.input + 1);
      pair.lost = displacement != displacement;
    } else {
      const Coordinate coordinate(shape, axis, centre, step, offset);
      const u32 in_window = u32(coordinate.floor) - start;
      floor = __float_as_uint(WHOLE) + in_window - first_parity, fraction = coordinate.fraction;
      pair.near = coordinate.inside && within(in_window, axis.window - 1);
      pair.outside = !coordinate.inside, pair.lost = coordinate.lost;
    }
    pair.swapped = floor & 1;
    pair.bytes[0] = (floor + 1 & ~1u) * pitch + bases[0];
    pair.bytes[1] = (floor & ~1u) * pitch + bases[1];
    pair.coeffs[0] = pair.swapped ? fraction : 1 - fraction;
    pair.coeffs[1] = pair.swapped ? 1 - fraction : fraction;
    return pair;
  }
};

// A point whose neighbours are all in the window.
struct Near {
  Pair rows, columns;
  float weight;

  __device__ __forceinline__ float coeff(int corner) const {
    return weight * rows.coeffs[corner / 2] * columns.coeffs[corner % 2];
  }

  // `turn` is how many bytes of the pixel's plane the lane has already visited.
  __device__ __forceinline__ char* address(int corner, int plane, int turn) const {
    return shared_pointer((rows.bytes[corner / 2] + columns.bytes[corner % 2]) ^ turn) + 128 * plane;
  }
};
