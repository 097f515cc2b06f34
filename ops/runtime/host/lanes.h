// The CPU's widest vector of `Real`, and its conversions from and to ELEMENT, the tensors' type (f16, bf16, f32, f64).
// Only the vector extensions of GCC and Clang are used, so the same code serves SSE, AVX2, AVX-512 and NEON.
#pragma once

#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

enum class f16 : uint16_t {};
enum class bf16 : uint16_t {};
using f32 = float;
using f64 = double;

using Element = ELEMENT;
using Real = std::conditional_t<sizeof(Element) == 8, double, float>;
constexpr int LANES = VECTOR_BYTES / sizeof(Real);

typedef Real Lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef double DoubleLanes __attribute__((vector_size(LANES * 8)));
typedef float FloatLanes __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef int32_t SignedWords __attribute__((vector_size(LANES * 4)));
typedef uint16_t HalfWords __attribute__((vector_size(LANES * 2)));

template <class To>
INLINE To load_bytes(const void* source) {
  To value;
  memcpy(&value, source, sizeof(To));
  return value;
}

INLINE Words load_words(const void* source) { return __builtin_convertvector(load_bytes<HalfWords>(source), Words); }

INLINE void store_words(void* target, Words words) {
  const HalfWords narrow = __builtin_convertvector(words, HalfWords);
  memcpy(target, &narrow, sizeof narrow);
}

INLINE Words choose(SignedWords mask, Words yes, Words no) { return (Words(mask) & yes) | (~Words(mask) & no); }

// LANES consecutive elements at any alignment. Stores round to nearest even and keep infinities and NaNs.
template <class T>
INLINE Lanes load_lanes(const T* source) {
  if constexpr (std::is_same_v<T, bf16>) {
    return __builtin_convertvector(FloatLanes(load_words(source) << 16), Lanes);
  } else if constexpr (std::is_same_v<T, f16>) {
    const Words bits = load_words(source);
    const SignedWords magnitude = SignedWords(bits & 0x7fff);
    const Words normal = Words(magnitude << 13) + (112 << 23);
    const Words subnormal = Words(__builtin_convertvector(magnitude, FloatLanes) * 0x1p-24f);
    const Words wide = choose(magnitude < 0x400, subnormal, normal) | (Words(magnitude >= 0x7c00) & 0x7f800000);
    return __builtin_convertvector(FloatLanes(wide | (bits & 0x8000) << 16), Lanes);
  } else {
    return load_bytes<Lanes>(source);
  }
}

template <class T>
INLINE void store_lanes(T* target, Lanes value) {
  if constexpr (sizeof(T) == 2) {
    const Words bits = Words(__builtin_convertvector(value, FloatLanes)), magnitude = bits & 0x7fffffff;
    const SignedWords is_nan = SignedWords(magnitude) > 0x7f800000;
    if constexpr (std::is_same_v<T, bf16>) {
      store_words(target, choose(is_nan, Words{} + 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
    } else {
      const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
      // Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding.
      const Words subnormal = Words(FloatLanes(magnitude) + 0.5f) - 0x3f000000;
      const Words finite = choose(SignedWords(magnitude) < (113 << 23), subnormal, normal);
      const Words special = (Words(is_nan) & 0x200) | 0x7c00;
      store_words(target, choose(SignedWords(magnitude) < (143 << 23), finite, special) | (bits >> 16 & 0x8000));
    }
  } else {
    memcpy(target, &value, sizeof value);
  }
}

// Treats two rows as 2x2 matrices of blocks of SIZE lanes and transposes each.
template <int SIZE, int... LANE>
INLINE void swap_blocks(Lanes& upper, Lanes& lower, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
#define SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(a, b, decltype(Lanes{} < Lanes{}){__VA_ARGS__})
#endif
  const Lanes a = upper, b = lower;
  upper = SHUFFLE((LANE & SIZE ? LANES + LANE - SIZE : LANE)...);
  lower = SHUFFLE((LANE & SIZE ? LANES + LANE : LANE + SIZE)...);
#undef SHUFFLE
}

template <int SIZE = LANES / 2>
INLINE void transpose(Lanes (&rows)[LANES]) {
  UNROLL for (int row = 0; row < LANES; ++row) {
    if (!(row & SIZE)) swap_blocks<SIZE>(rows[row], rows[row | SIZE], std::make_integer_sequence<int, LANES>());
  }
  if constexpr (SIZE > 1) transpose<SIZE / 2>(rows);
}
