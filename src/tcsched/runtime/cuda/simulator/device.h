// CUDA C++ for the host's compiler. It includes no standard header, so that it compiles quickly.
// build.py deals with __global__, __launch_bounds__ and extern __shared__.
#include "interface.h"

#define TC_SIMULATOR 1
#define __CUDACC__ 1
#define __CUDA_ARCH__ 900
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define NULL __null
#define SIM_INLINE static __forceinline__

using size_t = decltype(sizeof 0);
using ptrdiff_t = long;
extern "C" int printf(const char*, ...);
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};

#define SIM_VECTORS(name, T)                                                    \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  SIM_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                \
  SIM_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(char, signed char) SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short) SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int) SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long) SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float) SIM_VECTORS(double, double)
struct int3 { int x, y, z; };
struct float3 { float x, y, z; };
SIM_INLINE int3 make_int3(int x, int y, int z) { return {x, y, z}; }
SIM_INLINE uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
SIM_INLINE float3 make_float3(float x, float y, float z) { return {x, y, z}; }

namespace sim {

template <class T> struct Identity { using Type = T; };
template <class T> using Same = typename Identity<T>::Type;  // takes no part in deduction

template <class To, class From> SIM_INLINE To bits_as(From from) {
  union { Word whole; From from; To to; } both = {0};
  both.from = from;
  return both.to;
}

struct DynamicShared {
  template <class T> operator T*() const { return (T*)dynamic_shared(); }
};

template <class T> constexpr char letter = sizeof(T) == 8 ? 'v' : '?';
template <class T> constexpr char letter<T*> = 'w';
template <class T> constexpr char letter<const T*> = 'r';

template <auto KERNEL> struct Entry;
template <class... P, void (*KERNEL)(P...)> struct Entry<KERNEL> {
  static constexpr char parameters[] = {letter<P>..., 0};
  template <int... I> struct Places {
    __attribute__((no_sanitize("thread"))) static void run(const Word* arguments) {
      KERNEL(*(const P*)(arguments + I)...);
    }
  };
  static constexpr auto run = Places<__integer_pack(sizeof...(P))...>::run;
};

}  // namespace sim

// The worker finds shared arrays as the thread-local symbols, measuring from this one.
thread_local char sim_anchor;
extern "C" char* sim_anchor_address() { return &sim_anchor; }

#define __syncthreads() ((void)sim::barrier(__COUNTER__, false))
#define __syncthreads_count(vote) sim::barrier(__COUNTER__, vote)
#define __syncthreads_or(vote) int(sim::barrier(__COUNTER__, vote) != 0)
#define __syncthreads_and(vote) int(sim::barrier(__COUNTER__, !(vote)) == 0)
#define __threadfence sim::fence
#define __threadfence_block sim::fence
#define __threadfence_system sim::fence
#define __trap() sim::trap("it calls __trap()")
#define assert(condition) ((condition) ? (void)0 : sim::trap("assert(" #condition ") fails"))
#define __builtin_assume(condition) ((void)0)

SIM_INLINE void __syncwarp(unsigned mask = ~0u) { sim::sync_warp(mask); }
SIM_INLINE unsigned __ballot_sync(unsigned mask, int vote) { return sim::ballot(mask, vote); }
SIM_INLINE int __any_sync(unsigned mask, int vote) { return sim::ballot(mask, vote) != 0; }
SIM_INLINE int __all_sync(unsigned mask, int vote) { return sim::ballot(mask, !vote) == 0; }
// Threads run one at a time, which CUDA allows, so no other is ever active.
SIM_INLINE unsigned __activemask() {
  return 1u << (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

#define SIM_SHUFFLE(name, mode)                                                                \
  template <class T> SIM_INLINE auto name(unsigned mask, T value, int operand, int width = 32) { \
    sim::Word bits = sim::bits_as<sim::Word>(+value);                                          \
    bits = sim::shuffle(mask, bits, sim::Shuffle::mode, operand, width);                       \
    return sim::bits_as<decltype(+value)>(bits);                                               \
  }
SIM_SHUFFLE(__shfl_sync, index) SIM_SHUFFLE(__shfl_up_sync, up)
SIM_SHUFFLE(__shfl_down_sync, down) SIM_SHUFFLE(__shfl_xor_sync, butterfly)

#define SIM_ATOMIC(name, update)                                        \
  template <class T> SIM_INLINE T name(T* address, sim::Same<T> value) { \
    T old;                                                              \
    sim::begin_atomic(&old, address, sizeof(T), false);                 \
    T updated = update;                                                 \
    sim::end_atomic(address, &updated, sizeof(T));                      \
    return old;                                                         \
  }
// In global memory, a float's atomic addition takes subnormal operands and results for 0.
template <class T> SIM_INLINE T sim_atomic_sum(const T*, T a, T b) { return a + b; }
SIM_INLINE float sim_atomic_sum(const float* address, float a, float b) {
  return sim::is_shared(address) ? a + b : sim::flushed(sim::flushed(a) + sim::flushed(b));
}
SIM_ATOMIC(atomicAdd, sim_atomic_sum(address, old, value)) SIM_ATOMIC(atomicSub, old - value) SIM_ATOMIC(atomicExch, value)
SIM_ATOMIC(atomicMin, value < old ? value : old) SIM_ATOMIC(atomicMax, value > old ? value : old)
SIM_ATOMIC(atomicAnd, old & value) SIM_ATOMIC(atomicOr, old | value)
SIM_ATOMIC(atomicXor, old ^ value) SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
SIM_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T> SIM_INLINE T atomicCAS(T* address, sim::Same<T> expected, sim::Same<T> value) {
  T old;
  sim::begin_atomic(&old, address, sizeof(T), true);
  if (old == expected) sim::end_atomic(address, &value, sizeof(T));
  return old;
}

template <class T> SIM_INLINE T __ldg(const T* address) { return *address; }
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define memcpy sim::copy_bytes
#define memset sim::fill_bytes

#include "arithmetic.h"
#include "twins.h"
