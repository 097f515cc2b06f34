// Exports a kernel under one calling convention, with the facts that a launch is checked against.
#pragma once

#include <runtime.h>

namespace emulator {

template <class Parameter>
struct Argument {
  static constexpr int pointers = 0, size_bytes = sizeof(Parameter);
  static Parameter from(void* const*, const void* sizes) { return *static_cast<const Parameter*>(sizes); }
};

template <class Element>
struct Argument<Element*> {
  static constexpr int pointers = 1, size_bytes = 0;
  static Element* from(void* const* pointer, const void*) { return static_cast<Element*>(*pointer); }
};

template <class Kernel>
struct Signature;

template <class... Parameters>
struct Signature<void(Parameters...)> {
  static constexpr int count = sizeof...(Parameters);
  static constexpr int pointers = (Argument<Parameters>::pointers + ... + 0);
  static constexpr int size_bytes = (Argument<Parameters>::size_bytes + ... + 0);
  static constexpr int is_pointer[] = {Argument<Parameters>::pointers..., 0};
  static_assert(count - pointers <= 1 && !is_pointer[pointers], "a kernel takes pointers, then one struct");

  template <int... positions>
  static void call(void (*kernel)(Parameters...), void* const* tensors, const void* sizes) {
    if constexpr (sizeof...(positions) < count) call<positions..., sizeof...(positions)>(kernel, tensors, sizes);
    else kernel(Argument<Parameters>::from(tensors + positions, sizes)...);
  }
};

}  // namespace emulator

#define EMULATOR_EXPORT_KERNEL(name)                                                                         \
  extern "C" EMULATOR_PUBLIC const int emulator_pointers = emulator::Signature<decltype(name)>::pointers;     \
  extern "C" EMULATOR_PUBLIC const int emulator_size_bytes = emulator::Signature<decltype(name)>::size_bytes; \
  extern "C" EMULATOR_PUBLIC void emulator_kernel(void* const* emulator_tensors, const void* emulator_sizes) { \
    emulator::Signature<decltype(name)>::call<>(name, emulator_tensors, emulator_sizes);                      \
  }
