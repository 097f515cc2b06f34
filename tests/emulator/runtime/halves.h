// Widens 16-bit floats, eight at a time.
#pragma once

#include <runtime.h>

namespace emulator {

using Words = unsigned __attribute__((vector_size(32)));
using Integers = int __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));

// `bits` has one number in the low half of each word.
template <Format format>
inline Floats widen_all(Words bits) {
  if constexpr (format == Format::bf16) return Floats(bits << 16);
  const Integers magnitude = Integers(bits & 0x7fff);
  const Integers normal = (magnitude << 13) + ((127 - 15) << 23);
  const Integers subnormal = Integers(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Integers wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return Floats(Words(wide) | (bits & 0x8000) << 16);
}

}  // namespace emulator
