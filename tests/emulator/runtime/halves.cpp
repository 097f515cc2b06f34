// cvt between float and the 16-bit floats.

#include "halves.h"

namespace emulator {
namespace {

unsigned shift_to_nearest_even(unsigned bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

}  // namespace

unsigned short narrow(Format format, float value) {
  if (value != value) return 0x7fff;
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  if (format == Format::bf16) return shift_to_nearest_even(bits, 16);

  const unsigned sign = bits >> 16 & 0x8000;
  const float magnitude = __builtin_fabsf(value);
  if (magnitude >= 0x1p16f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | unsigned(__builtin_rintf(magnitude * 0x1p24f));
  return sign | shift_to_nearest_even((bits & 0x7fffffff) - ((127 - 15) << 23), 13);
}

float widen_f16(unsigned short bits) { return widen_all<Format::f16>(Words{bits})[0]; }

}  // namespace emulator
