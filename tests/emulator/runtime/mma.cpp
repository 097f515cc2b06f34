// mma.m16n8k16. With g = lane / 4 and t = lane % 4, the PTX manual gives a lane:
//
//   a0 = A[g][2t, 2t+1]    a1 = A[g+8][2t, 2t+1]    a2, a3 = the same, 8 columns on
//   b0 = B[2t, 2t+1][g]    b1 = the same, 8 rows on
//   sums = C[g][2t, 2t+1], C[g+8][2t, 2t+1]
//
// Lanes put their fragments into whole matrices, and the last to arrive multiplies those.

#include "halves.h"
#include "launch.h"

namespace emulator {
namespace {

using FourFloats = float __attribute__((vector_size(16)));
using FourDoubles = double __attribute__((vector_size(32)));
using FourLongs = long long __attribute__((vector_size(32)));

constexpr int depth = 16;

// A word holds two neighbours along k.
struct Product {
  Words a[16];  // [row][k / 2]
  Words b[8];   // [k / 2][column]
  alignas(32) float sums[16][8], results[16][8];
};

Product products[max_threads / 32];

template <Format format>
inline void widen_pairs(Words pairs, double* even, double* odd) {
  const Floats low = widen_all<format>(pairs & 0xffff), high = widen_all<format>(pairs >> 16);
  for (int i = 0; i < 8; i++) even[i] = low[i];
  for (int i = 0; i < 8; i++) odd[i] = high[i];
}

// Tensor cores add exact products and then truncate, so a long sum drifts towards zero. Clearing the 29 bits that
// a float lacks does the same.
inline FourFloats truncate(FourDoubles sums) {
  return __builtin_convertvector(FourDoubles(FourLongs(sums) & ~((1ll << 29) - 1)), FourFloats);
}

template <Format format>
void multiply(int warp, uint32_t) {
  Product& product = products[warp];
  alignas(32) double a[16][2][8], b[8][2][8];
  for (int row = 0; row < 16; row++) widen_pairs<format>(product.a[row], a[row][0], a[row][1]);
  for (int pair = 0; pair < depth / 2; pair++) widen_pairs<format>(product.b[pair], b[pair][0], b[pair][1]);

  // Four rows at a time make eight independent sums, which fill the host's pipeline.
  for (int row = 0; row < 16; row += 4) {
    const auto* before = reinterpret_cast<const FourFloats*>(product.sums[row]);
    auto* after = reinterpret_cast<FourFloats*>(product.results[row]);
    FourDoubles sums[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) sums[i] = FourDoubles{before[i][0], before[i][1], before[i][2], before[i][3]};
#pragma GCC unroll 16
    for (int k = 0; k < depth; k++) {
      const auto* b_row = reinterpret_cast<const FourDoubles*>(b[k / 2][k % 2]);
#pragma GCC unroll 8
      for (int i = 0; i < 8; i++) sums[i] += a[row + i / 2][k % 2][k / 2] * b_row[i % 2];
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) after[i] = truncate(sums[i]);
  }
  report.products++;
}

}  // namespace

void mma_k16(Format format, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  static constexpr WarpOperation in_f16{"mma_k16", true, multiply<Format::f16>};
  static constexpr WarpOperation in_bf16{"mma_k16", true, multiply<Format::bf16>};
  const unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};

  Product& product = products[thread_index.x / 32];
  const int g = thread_index.x % 32 / 4, t = thread_index.x % 4;
#pragma GCC unroll 2
  for (int step = 0; step < depth / 8; step++) {
    product.a[g][t + 4 * step] = a[2 * step];
    product.a[g + 8][t + 4 * step] = a[2 * step + 1];
    product.b[t + 4 * step][g] = b[step];
  }
  memcpy(&product.sums[g][2 * t], sums, 8);
  memcpy(&product.sums[g + 8][2 * t], sums + 2, 8);
  join_warp(format == Format::f16 ? in_f16 : in_bf16);
  memcpy(sums, &product.results[g][2 * t], 8);
  memcpy(sums + 2, &product.results[g + 8][2 * t], 8);
}

}  // namespace emulator
