// Elements and indices: conversions, packed vectors, and division by a run-time constant.
#pragma once

#include <ptx.cuh>

__device__ __forceinline__ f32 widen(f32 value) { return value; }
__device__ __forceinline__ f64 widen(f64 value) { return value; }

// What elements of type T accumulate in.
template <class T>
using Sum = decltype(widen(T{}));

template <class T>
__device__ __forceinline__ T narrow(Sum<T> value) {
  if constexpr (sizeof(T) == 2) return T{u16(pack<T>(value, 0))};
  else return value;
}

// Divides numbers from 0 to 2^31 - 1 by a multiplication. Made by `divisor` in plan.py.
struct Divisor {
  int value;
  u32 multiplier, shift;

  // Leaves the quotient in `number` and returns the remainder.
  __device__ __forceinline__ int split(int& number) const {
    const int quotient = (__umulhi(number, multiplier) + number) >> shift, remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

// Whether 0 <= index < size.
__device__ __forceinline__ bool within(int index, int size) { return u32(index) < u32(size); }

template <class T, int BYTES> struct WordOf {
  using Type = u32;
};
template <class T> struct WordOf<T, 2> {
  using Type = u16;
};
template <int BYTES> struct WordOf<f64, BYTES> {
  using Type = f64;
};

// COUNT elements that stay packed in registers, where a Vector of 16-bit elements would take a register each.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Bits {
  using Word = typename WordOf<T, sizeof(T) * COUNT>::Type;
  Word words[sizeof(T) * COUNT / sizeof(Word)];

  __device__ __forceinline__ T get(int index) const {
    if constexpr (sizeof(T) == 2) return T{u16(words[index / 2] >> index % 2 * 16)};
    else if constexpr (sizeof(T) == 4) return __uint_as_float(words[index]);
    else return words[index];
  }

  // Elements must be set in rising order.
  __device__ __forceinline__ void set(int index, T value) {
    if constexpr (sizeof(T) == 2) words[index / 2] = index % 2 ? words[index / 2] | u32(value.bits) << 16 : value.bits;
    else if constexpr (sizeof(T) == 4) words[index] = __float_as_uint(value);
    else words[index] = value;
  }
};

// `value(0)` to `value(COUNT - 1)`, rounded and packed.
template <class T, int COUNT, class Value>
__device__ __forceinline__ Bits<T, COUNT> rounded(Value value) {
  Bits<T, COUNT> bits;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if constexpr (sizeof(T) > 2 || COUNT == 1) bits.set(i, narrow<T>(value(i)));
    else if (i % 2) bits.words[i / 2] = pack<T>(value(i - 1), value(i));
  }
  return bits;
}

// Element `which` of each of `rows`: one line of their transpose.
template <class T, int WIDTH, int COUNT>
__device__ __forceinline__ Bits<T, COUNT> gather(const Bits<T, WIDTH> (&rows)[COUNT], int which) {
  Bits<T, COUNT> line;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if constexpr (sizeof(T) > 2 || COUNT == 1) line.set(i, rows[i].get(which));
    else if (i % 2)
      line.words[i / 2] =
          __byte_perm(rows[i - 1].words[which / 2], rows[i].words[which / 2], which % 2 ? 0x7632 : 0x5410);
  }
  return line;
}

// Calls `use(index, read(index))` from `first` to `end`, with COUNT reads in flight. In an unrolled loop the compiler
// would wait for each read before it tests whether there is another.
template <int COUNT, class Read, class Use>
__device__ __forceinline__ void for_reads(int first, int end, int step, Read read, Use use) {
#pragma unroll 1
  for (; first < end; first += COUNT * step) {
    decltype(read(0)) held[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) held[i] = read(first + i * step < end ? first + i * step : first);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (first + i * step < end) use(first + i * step, held[i]);
    }
  }
}

template <int N> struct Constant {
  static constexpr int VALUE = N;
};

// Calls `body` with `vector` as a Constant. An access width chosen at run time does not multiply the variants to
// compile.
template <int WIDEST, class Body>
__device__ __forceinline__ void with_vector(int vector, Body body) {
  if (WIDEST == 1 || vector == WIDEST) body(Constant<WIDEST>{});
  else if constexpr (WIDEST > 1) with_vector<WIDEST / 2>(vector, body);
}
