// The launch in progress, and how the runtime's parts reach each other. gpu.py mirrors the three structs.
#pragma once

#include <runtime.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace emulator {

struct Span {
  char* start;
  size_t bytes;
};

struct Request {
  void (*kernel)(void* const* tensors, const void* sizes);
  const Span* tensors;
  const int* sizes;
  int tensor_count;
  Index grid;
  int threads, shared_bytes, reverse;
};

struct Report {
  long long products, bank_conflicts;
  size_t frames[16];  // the call stack at a fault, as offsets into the kernel's library
  char error[512];
};

constexpr int max_threads = 1024;
constexpr int poison = 0xff;  // NaN in every float type

inline Request request;
inline Report report;
inline bool inside_block;

// fibres.cpp
void run_block(void* const* tensors);

// memory.cpp
void* const* map_memory();  // returns the kernel's pointer arguments
void check_guards();
void copy_results_back();
void unmap_memory();
const char* describe_address(const void* address);

// copies.cpp
void forget_copies();

// An instruction that a warp's lanes execute together. The last to arrive runs `finish` for all.
struct WarpOperation {
  const char* name;
  bool needs_every_lane;
  void (*finish)(int warp, uint32_t lanes);
};

void join_warp(const WarpOperation& operation);

}  // namespace emulator
