// The keywords and functions that NVRTC knows without a header.
#pragma once

#include <runtime.h>

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))

namespace emulator {
constexpr int thread_bound(int threads, int /* blocks */ = 1) { return threads; }
}

// Stands between `void` and the kernel's name: closes that declaration, exports the bound and opens another.
#define __launch_bounds__(...)                                                                      \
  emulator_unused();                                                                                \
  extern "C" EMULATOR_PUBLIC const int emulator_thread_bound = emulator::thread_bound(__VA_ARGS__); \
  extern "C" void

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::block_barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::block_barrier(!vote) == 0; }
inline void __syncwarp() { emulator::warp_barrier(); }
inline void __threadfence() {}  // one host thread sees its own writes in order

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

// Mixed signs compare as unsigned, and a NaN loses to a number, as in CUDA.
template <class First, class Second>
inline auto min(First a, Second b) -> decltype(a + b) { return a < b || b != b ? a : b; }
template <class First, class Second>
inline auto max(First a, Second b) -> decltype(a + b) { return a > b || b != b ? a : b; }

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

inline float sqrtf(float value) { return __builtin_sqrtf(value); }
inline float __expf(float value) { return __builtin_expf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

// Conversions to integers saturate. That of a NaN differs between them on a GPU, so nothing may rely on it.
inline int __double2int_rd(double value) {
  const int truncated = min(max(value, -0x1p31), 0x1p31 - 1);
  return truncated - (value < truncated && value > -0x1p31);
}
inline int __float2int_rd(float value) { return __double2int_rd(value); }
inline long long __double2ll_rn(double value) {
  const double shift = value < 0 ? -0x1p52 : 0x1p52;  // from here on, doubles are whole
  return min(max(__builtin_fabs(value) < 0x1p52 ? value + shift - shift : value, -0x1p63), 0x1p63 - 1024);
}
inline int __float2int_rn(float value) { return __double2int_rd(__double2ll_rn(value)); }

inline float __fmaf_rd(float a, float b, float c) {
  // The exact result is sum + error.
  const double product = double(a) * b, sum = product + c, from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  const float nearest = sum;
  const bool too_high = nearest > sum || (nearest == sum && error < 0);
  if (!too_high) return nearest;
  return nearest == 0 ? -0x1p-149f : __int_as_float(__float_as_int(nearest) + (nearest > 0 ? -1 : 1));
}
inline float __fmaf_ru(float a, float b, float c) { return -__fmaf_rd(-a, b, -c); }
inline float __fadd_rd(float a, float b) { return __fmaf_rd(a, 1, b); }

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
