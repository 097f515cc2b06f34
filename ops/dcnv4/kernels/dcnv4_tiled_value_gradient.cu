// The values' gradient. A block sums its tile's terms in a window, for PLANES planes of 8 channels, and hands the
// window to the sink. See tiled.cuh for what a block and a thread own.
//
// Shared memory has native atomics for integers only, so the window is in 32-bit fixed point. Each channel's scale
// comes from a bound on the tile's terms. Where a bound is not finite, all points count as far.
//
// A lane's register c has channel c ^ (lane % 8) of a plane, so that a warp's atomics fall in 32 different banks.

#include "sink.cuh"
#include "tiled.cuh"

constexpr int CHANNELS = 8 * PLANES;
using Four = Bits<Element, 4>;

// For 16-bit elements 22 bits to a term are plenty, and an addition rounds to those faster than a conversion does. The
// bound is then the largest of the threads', of which there are at most 512. Otherwise it is their sum.
constexpr bool SHORT_TERMS = sizeof(Element) == 2;
constexpr float STEPS_PER_BOUND = SHORT_TERMS ? 4e6f : 2e9f;
static_assert(THREADS <= 512);

__device__ __forceinline__ float joint_bound(float a, float b) { return SHORT_TERMS ? max(a, b) : a + b; }

__device__ __forceinline__ u32 rounded_product(float a, float b) {
  return SHORT_TERMS ? __float_as_uint(fmaf(a, b, WHOLE)) - __float_as_uint(WHOLE) : __float2int_rn(a * b);
}

__device__ __forceinline__ void reorder_for_lane(float (&plane)[8]) {
#pragma unroll
  for (int bit = 1; bit < 8; bit *= 2) {
#pragma unroll
    for (int c = 0; c < 8; c++) {
      if (c & bit) continue;
      const float low = plane[c], high = plane[c + bit];
      plane[c] = threadIdx.x & bit ? high : low, plane[c + bit] = threadIdx.x & bit ? low : high;
    }
  }
}

// The warp's bound for channel lane % 8.
__device__ __forceinline__ float warp_bound(const float (&plane)[8]) {
  float bounds[8];
#pragma unroll
  for (int c = 0; c < 8; c++) bounds[c] = min(fabsf(plane[c]), __uint_as_float(0x7f800000));  // NaN becomes infinity
#pragma unroll
  for (int half = 4; half; half /= 2) {
#pragma unroll
    for (int c = 0; c < half; c++) bounds[c] = joint_bound(bounds[c], shuffle_xor(bounds[c + half], half));
  }
  const float bound = joint_bound(bounds[0], shuffle_xor(bounds[0], 8));
  return joint_bound(bound, shuffle_xor(bound, 16));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    dcnv4_tiled_value_gradient(const Element* __restrict__ grad_output, const Element* __restrict__ offset_mask,
                               void* sums, u32* exponents, const __grid_constant__ Shape shape) {
  int block = blockIdx.x;
  const int first_channel = shape.parts.split(block) * CHANNELS,
            channels = min(CHANNELS, shape.channels - first_channel);
  const Tile<PLANES, 4> tile(shape, block);
  const Site& site = tile.site;
  const Sink sink{sums, exponents, shape.sum_bits};
  const u32 lane = threadIdx.x % 32;
  float *steps = reinterpret_cast<float*>(tile.spare()), *scales = steps + CHANNELS, *warp_bounds = scales + CHANNELS;

  tile.fetch_records(offset_mask);
  commit_copies();
  const Element* own = grad_output + shape.channel_at(site.pixel, site.group) + first_channel;
  Four packed[2 * PLANES];
#pragma unroll
  for (int i = 0; i < 2 * PLANES; i++) packed[i] = !tile.repeats && 4 * i < channels ? load<Four>(own + 4 * i) : Four{};
  for (u32 address = tile.window + 16 * threadIdx.x; address < tile.sheet; address += 16 * blockDim.x)
    store(shared_pointer(address), Vector<u32, 4>{});
  await_copies();
  __syncwarp();

  // Weights are divided by their total and the gradient is multiplied by it, so that neither factor can overflow.
  float total_weight = 0x1p-126f;
  if (!tile.repeats) {
    site.for_each_point(shape, tile.record(), [&](const Point& point) {
      if (point.inside()) total_weight += fabsf(point.weight);
    });
  }
  float upstream[PLANES][8];
#pragma unroll
  for (int plane = 0; plane < PLANES; plane++) {
#pragma unroll
    for (int c = 0; c < 8; c++) upstream[plane][c] = total_weight * widen(packed[2 * plane + c / 4].get(c % 4));
    reorder_for_lane(upstream[plane]);
    const float bound = warp_bound(upstream[plane]);
    if (lane < 8) warp_bounds[threadIdx.x / 32 * CHANNELS + 8 * plane + lane] = bound;
  }
  __syncthreads();
  float bound = 0x1p-94f;  // keeps the step normal
  if (threadIdx.x < CHANNELS) {
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / 32; warp++) bound = joint_bound(bound, warp_bounds[warp * CHANNELS + lane]);
    steps[lane] = bound * (1 / STEPS_PER_BOUND), scales[lane] = STEPS_PER_BOUND / bound;
  }
  const bool bounded = __syncthreads_and(bound < 0x1p127f);

  if (!tile.repeats) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) upstream[c / 8][c % 8] *= scales[c ^ lane % 8];
    const float per_weight = 1 / total_weight;
    const auto near = [&](int, Near point) {
      point.weight *= per_weight;
#pragma unroll
      for (int corner = 0; corner < 4; corner++) {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
          atomic_add(reinterpret_cast<u32*>(point.address(corner, c / 8, c % 8 * 4)),
                     rounded_product(point.coeff(corner), upstream[c / 8][c % 8]));
      }
    };
    const PointSet far = bounded ? tile.for_each_near<1>(near, [](int) {}) : u64(-1) >> (64 - POINTS);
    tile.for_each_of(far, [&](int, const Point& point) {
      if (!point.inside()) return;
#pragma unroll 1
      for (int c = 0; c < channels; c += 4) sink.spread(shape, site, point, first_channel + c, load<Four>(own + c));
    });
  }
  __syncthreads();

  const auto origin = [&](int piece) { return site.input_at(shape, 0, 0) + first_channel + 4 * piece; };
  tile.for_each_piece(origin, [&](const char* address, int piece, bool on_map, i64 index) {
    const auto counts = load<Vector<int, 4>>(address);
    if (!on_map || 4 * piece >= channels || !(counts.at[0] | counts.at[1] | counts.at[2] | counts.at[3])) return;
    auto terms = load<Vector<float, 4>>(steps + 4 * piece);
#pragma unroll
    for (int c = 0; c < 4; c++) terms.at[c] *= counts.at[c];
    sink.add(index, terms);
  });
}
