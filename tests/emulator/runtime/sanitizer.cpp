// The functions that a kernel built with -fsanitize calls on a failed check, in place of libubsan's.

#include "launch.h"

namespace emulator {

struct SourceLocation {
  const char* file;
  unsigned line, column;
};

struct TypeMismatch {
  SourceLocation location;
  const void* type;
  unsigned char log_alignment;
};

extern "C" EMULATOR_PUBLIC void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* access, const void* at) {
  fail("misaligned access of %d bytes at %s", 1 << access->log_alignment, describe_address(at));
}

extern "C" EMULATOR_PUBLIC void __ubsan_handle_out_of_bounds_abort(const SourceLocation*, uintptr_t index) {
  fail("out-of-bounds array index %d", int(index));
}

// A GPU shifts everything out where the host wraps the count around.
extern "C" EMULATOR_PUBLIC void __ubsan_handle_shift_out_of_bounds_abort(const void*, uintptr_t, uintptr_t count) {
  fail("shift by %d bits", int(count));
}

}  // namespace emulator
