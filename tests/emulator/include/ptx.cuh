// ops/runtime/include/ptx.cuh for a host compiler. The work is done in ../runtime, which is optimised and built once.
#pragma once

#include <runtime.h>
#include <scalars.cuh>

namespace emulator {

template <class T>
constexpr Format format_of = same_type<T, f16> ? Format::f16 : Format::bf16;

// The `value` of another lane.
template <class T>
T from_lane(T value, int lane) {
  static_assert(sizeof(T) <= exchange_bytes);
  return load<T>(exchange(&value, sizeof(T)) + (lane & 31) * exchange_bytes);
}

// Fibres switch only at barriers, so a plain sum is atomic.
template <class T>
T fetch_add(T* target, T value) {
  check_atomic(target, sizeof(T));
  const T old = *target;
  *target = old + value;
  return old;
}

}  // namespace emulator

inline char* shared_memory() { return emulator::shared_start; }

inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory(); }

template <class T>
inline u32 pack(float low, float high) {
  return emulator::narrow(emulator::format_of<T>, low) | u32(emulator::narrow(emulator::format_of<T>, high)) << 16;
}

inline float widen(f16 value) { return emulator::widen_f16(value.bits); }

inline float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

template <class T>
inline void mma_k16(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  emulator::mma_k16(emulator::format_of<T>, sums, a0, a1, a2, a3, b0, b1);
}

template <class T>
inline void mma_k8(float* sums, u32 a0, u32 a1, u32 b) { mma_k16<T>(sums, a0, a1, 0, 0, b, 0); }

template <int COUNT, bool TRANSPOSE = false>
inline void load_matrices(u32* to, const void* row) {
  static_assert(COUNT == 2 || COUNT == 4);
  emulator::load_matrices(to, row, COUNT, TRANSPOSE);
}

inline u32 load_shared(u32 address) { return load<u32>(shared_memory() + address); }

template <int BYTES>
inline void start_copy(void* target, const void* source, bool inside = true) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  emulator::start_copy(target, source, BYTES, inside ? BYTES : 0);
}

inline void start_partial_copy(void* target, const void* source, int bytes) {
  emulator::start_copy(target, source, 16, bytes);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int PENDING = 0>
inline void await_copies() {
  emulator::await_copies(PENDING);
}

// Touches both ends, so that a stray or misaligned range fails.
inline void prefetch(const void* source, u32 bytes) {
  using Piece = Vector<u32, 4>;
  volatile u32 ends = load<Piece>(source).at[0] ^ load<Piece>(static_cast<const char*>(source) + bytes - 16).at[3];
}

inline float power_of_two(float exponent) { return __builtin_exp2f(exponent); }
inline float reciprocal(float value) { return 1 / value; }

inline float shuffle_xor(float value, int mask) { return emulator::from_lane(value, threadIdx.x ^ mask); }
inline f64 shuffle_xor(f64 value, int mask) { return emulator::from_lane(value, threadIdx.x ^ mask); }

template <class T>
inline T shuffle(T value, int lane) { return emulator::from_lane(value, lane); }

inline float atomic_add(float* target, float value) { return emulator::fetch_add(target, value); }
inline u32 atomic_add(u32* target, u32 value) { return emulator::fetch_add(target, value); }
inline f64 atomic_add(f64* target, f64 value) { return emulator::fetch_add(target, value); }
inline u64 atomic_add(u64* target, u64 value) { return emulator::fetch_add(target, value); }
inline u32 atomic_max(u32* target, u32 value) { return emulator::fetch_add(target, max(*target, value) - *target); }

inline void atomic_add(float* target, const Vector<float, 4>& values) {
  emulator::check_global("vector atomic", target, sizeof values);
  for (int i = 0; i < 4; i++) target[i] += values.at[i];
}

inline char* shared_pointer(u32 address) { return shared_memory() + address; }

template <class T>
inline T kept(T value) { return value; }
