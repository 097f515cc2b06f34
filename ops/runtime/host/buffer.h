// Uninitialised heap memory, aligned to a cache line. False if there was none left.
#pragma once

#include <stdlib.h>

template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count) {
    if (posix_memalign(&memory, 64, (count ? count : 1) * sizeof(T))) memory = nullptr;
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { free(memory); }
  operator T*() const { return static_cast<T*>(memory); }

 private:
  void* memory;
};
