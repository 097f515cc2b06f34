// All of the kernels' inline PTX. tests/emulator has the same functions for a host compiler.
#pragma once

#include <scalars.cuh>

// The block's dynamic shared memory.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Rounds two floats to nearest and packs them, `low` at the lower address.
template <class T>
__device__ __forceinline__ u32 pack(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (same_type<T, f16>) asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  static_assert(same_type<T, f16>, "Turing has no bf16");
  asm("{.reg .f16 low,high; cvt.rn.f16.f32 low,%1; cvt.rn.f16.f32 high,%2; mov.b32 %0,{low,high};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

__device__ __forceinline__ float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0,%1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ __forceinline__ float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

// One instruction each, good to about one part in 2^22. Results below 2^-126 become zero.
__device__ __forceinline__ float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(exponent));
  return exponent;
}

__device__ __forceinline__ float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0,%0;" : "+f"(value));
  return value;
}

// sums (16x8) += a (16x8) * b (8x8)
template <class T>
__device__ __forceinline__ void mma_k8(float* sums, u32 a0, u32 a1, u32 b) {
#define MMA(type)                                                                                             \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a0), "r"(a1), "r"(b))
  if constexpr (same_type<T, f16>) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// sums (16x8) += a (16x16) * b (16x8)
template <class T>
__device__ __forceinline__ void mma_k16(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ < 800
  mma_k8<T>(sums, a0, a1, b0);
  mma_k8<T>(sums, a2, a3, b1);
#else
#define MMA(type)                                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                          \
      "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"                                                    \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                            \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (same_type<T, f16>) MMA("f16");
  else MMA("bf16");
#undef MMA
#endif
}

// Loads COUNT (2 or 4) 8x8 matrices of 16-bit elements. Lanes 8q to 8q + 7 each point at one row of matrix q.
template <int COUNT, bool TRANSPOSE = false>
__device__ __forceinline__ void load_matrices(u32* to, const void* row) {
#define LOAD_2(transpose)                                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" transpose ".shared.b16 {%0,%1},[%2];"                          \
               : "=r"(to[0]), "=r"(to[1]) : "r"(shared_address(row)) : "memory")
#define LOAD_4(transpose)                                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transpose ".shared.b16 {%0,%1,%2,%3},[%4];"                    \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (COUNT == 2 && TRANSPOSE) LOAD_2(".trans");
  else if constexpr (COUNT == 2) LOAD_2("");
  else if constexpr (TRANSPOSE) LOAD_4(".trans");
  else LOAD_4("");
#undef LOAD_2
#undef LOAD_4
}

// A load that is never merged with another from the same address, so each gets a register of its own.
__device__ __forceinline__ u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.volatile.shared.u32 %0,[%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// Starts copying BYTES (4, 8 or 16) into shared memory, or zeros unless `inside`. Turing copies at once.
template <int BYTES>
__device__ __forceinline__ void start_copy(void* target, const void* source, bool inside = true) {
#if __CUDA_ARCH__ < 800
  using Words = Vector<u32, BYTES / 4>;
  store(target, inside ? load<Words>(source) : Words{});
#else
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(shared_address(target)), "l"(source),
                 "r"(inside ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0],[%1],%2,%3;" ::"r"(shared_address(target)), "l"(source), "n"(BYTES),
                 "r"(inside ? BYTES : 0) : "memory");
  }
#endif
}

// The same for 16 bytes, of which only the first `bytes` are read. That must be an even number.
__device__ __forceinline__ void start_partial_copy(void* target, const void* source, int bytes) {
#if __CUDA_ARCH__ < 800
  if (bytes % 16 == 0) return start_copy<16>(target, source, bytes);
  Vector<u32, 4> words = {};
#pragma unroll
  for (int i = 0; i < 7; i++) {
    if (2 * i < bytes) words.at[i / 2] |= u32(static_cast<const u16*>(source)[i]) << i % 2 * 16;
  }
  store(target, words);
#else
  asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(shared_address(target)), "l"(source), "r"(bytes)
               : "memory");
#endif
}

// Closes this thread's current group of copies.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING = 0>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#else
  asm volatile("" ::: "memory");  // the copies may be read as another type, which the compiler could do too early
#endif
}

// A hint to bring a run of 16-byte pieces into the L2 cache. GPUs before Hopper go without.
__device__ __forceinline__ void prefetch(const void* source, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

__device__ __forceinline__ float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
__device__ __forceinline__ f64 shuffle_xor(f64 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// The `value` of lane `lane` modulo 32.
template <class T>
__device__ __forceinline__ T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }

// These return the old value.
__device__ __forceinline__ float atomic_add(float* target, float value) { return atomicAdd(target, value); }
__device__ __forceinline__ u32 atomic_add(u32* target, u32 value) { return atomicAdd(target, value); }
__device__ __forceinline__ f64 atomic_add(f64* target, f64 value) { return atomicAdd(target, value); }
__device__ __forceinline__ u64 atomic_add(u64* target, u64 value) { return atomicAdd(target, value); }
__device__ __forceinline__ u32 atomic_max(u32* target, u32 value) { return atomicMax(target, value); }

// Adds to global memory, in one request from Hopper on. Each element is atomic by itself.
__device__ __forceinline__ void atomic_add(float* target, const Vector<float, 4>& values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0],{%1,%2,%3,%4};" ::"l"(target), "f"(values.at[0]), "f"(values.at[1]),
               "f"(values.at[2]), "f"(values.at[3]));
#else
  for (int i = 0; i < 4; i++) atomicAdd(target + i, values.at[i]);
#endif
}

// The inverse of `shared_address`.
__device__ __forceinline__ char* shared_pointer(u32 address) {
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Hides how a value was made, so that the compiler keeps it in registers and does not work it out again at each use.
__device__ __forceinline__ u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ float kept(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* kept(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}
