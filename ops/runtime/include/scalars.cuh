// Scalar types. The 16-bit floats are bare bits, which spares every compilation CUDA's large headers.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

// COUNT elements that move in one access. `load` and `store` are the only way to reinterpret memory.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Vector {
  T at[COUNT];
};

template <class V>
__device__ __forceinline__ V load(const void* source) { return *static_cast<const V*>(source); }

template <class V>
__device__ __forceinline__ void store(void* target, const V& value) { *static_cast<V*>(target) = value; }
