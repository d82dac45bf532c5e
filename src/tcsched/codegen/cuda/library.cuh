// The device functions that emitted kernels call: C++17 with no headers, for sm_75 and later.
//
// A line "//: NAMES" starts the part that defines NAMES; "//: NAMES if OTHER" is an overload that
// is wanted only where OTHER is. A part may use only the parts above it.
// A part with the name of a builtin takes the place of CUDA's own function or of its formula.
// What stands under "#ifndef TC_SIMULATOR" has a twin in runtime/cuda/simulator/twins.h.

//: is_float
template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;
template <> constexpr bool is_float<double> = true;

//: is_signed
template <class T> constexpr bool is_signed = T(-1) < T(1);

//: wrapping
// The value in a type whose arithmetic cannot overflow.
template <class T> TC_INLINE auto wrapping(T x) {
  if constexpr (is_float<T>) return x;
  else if constexpr (sizeof(T) == 8) return (unsigned long long)x;
  else return (unsigned)x;
}

//: add
template <class T> TC_INLINE T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }

//: sub
template <class T> TC_INLINE T sub(T a, T b) { return T(wrapping(a) - wrapping(b)); }

//: mul
template <class T> TC_INLINE T mul(T a, T b) { return T(wrapping(a) * wrapping(b)); }

//: neg
template <class T> TC_INLINE T neg(T x) { return T(-wrapping(x)); }

//: abs
template <class T> TC_INLINE T abs(T x) {
  if constexpr (is_float<T>) return fabs(x);
  else if constexpr (is_signed<T>) return x < 0 ? neg(x) : x;
  else return x;
}

//: div
// Rounds down, and gives 0 for a zero divisor.
template <class T> TC_INLINE T div(T a, T b) {
  if constexpr (is_float<T>) return a / b;
  else if constexpr (!is_signed<T>) return b == 0 ? T(0) : T(a / b);
  else if (b == 0) return 0;
  else if (b == -1) return neg(a);
  else return T(a / b - (a % b != 0 && (a < 0) != (b < 0)));
}

//: mod
// Takes the sign of the divisor.
template <class T> TC_INLINE T mod(T a, T b) {
  if constexpr (is_float<T>) {
    T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
  } else if constexpr (is_signed<T>) {
    T rest = b == 0 || b == -1 ? T(0) : T(a % b);
    return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
  } else {
    return b == 0 ? T(0) : T(a % b);
  }
}

//: strong_mul strong_div
template <class T> TC_INLINE T strong(T c, T a, T b) { return c != c && a == a && b == b ? 0 : c; }
template <class T> TC_INLINE T strong_mul(T a, T b) { return strong(a * b, a, b); }
template <class T> TC_INLINE T strong_div(T a, T b) { return strong(a / b, a, b); }

//: hypot
// CUDA's own rounds the greatest finite double up to infinity.
template <class T> TC_INLINE T hypot(T a, T b) {
  const T x = a < 0 ? -a : a, y = b < 0 ? -b : b, negligible = T(1) / (1 << 27);
  if (x < y * negligible) return y;
  if (y < x * negligible) return x;
  if constexpr (sizeof(T) == 8) return ::hypot(a, b);
  else return ::hypotf(a, b);
}

//: log2
// CUDA's logarithms can miss a whole number by an ulp.
template <class T> TC_INLINE T log2(T x) {
  int exponent = 0;
  if constexpr (sizeof(T) == 8) return ::frexp(x, &exponent) == 0.5 ? exponent - 1 : ::log2(x);
  else return ::frexpf(x, &exponent) == 0.5f ? exponent - 1 : ::log2f(x);
}

//: log10
template <class T> TC_INLINE T log10(T x) {
  T found;
  if constexpr (sizeof(T) == 8) found = ::log10(x);
  else found = ::log10f(x);
  const T whole = ::rintf(float(found));
  if (!(whole >= 0 && whole <= 22 && ::fabsf(float(found - whole)) < 1e-5f)) return found;
  double power = 1;  // exact up to 1e22
  for (int n = 0; n < int(whole); n++) power *= 10;
  return x == power ? ::fabsf(float(whole)) : found;
}

//: min
template <class T> TC_INLINE T min(T a, T b) {
  if constexpr (__is_class(T)) return T::nearest(min(a.widened(), b.widened()));
  else return a <= b || a != a ? a : b;
}
#if __CUDA_ARCH__ >= 800 && !defined(TC_SIMULATOR)
template <> TC_INLINE float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

//: max
template <class T> TC_INLINE T max(T a, T b) {
  if constexpr (__is_class(T)) return T::nearest(max(a.widened(), b.widened()));
  else return a >= b || a != a ? a : b;
}
#if __CUDA_ARCH__ >= 800 && !defined(TC_SIMULATOR)
template <> TC_INLINE float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

//: rounded_to_odd
// A float that rounds to 16 bits just as x does: where it is inexact it is odd, and so no tie.
template <class T> TC_INLINE float rounded_to_odd(T x) {
  if constexpr (sizeof(T) < 4 || (is_float<T> && sizeof(T) == 4)) {
    return float(x);
  } else {
    float cut;
    if constexpr (is_float<T>) cut = __double2float_rz(x);
    else if constexpr (is_signed<T>) cut = __ll2float_rz(x);
    else cut = __ull2float_rz(x);
    return __uint_as_float(__float_as_uint(cut) | (T(cut) != x));
  }
}

//: loaded_by_now
// No instructions, but the compiler may use none of the values before it has loaded them all.
#ifndef TC_SIMULATOR
template <int COUNT, class T> TC_INLINE void loaded_by_now(T* values) {
#pragma unroll
  for (int n = 0; n < 2 * COUNT; n++) {
    if constexpr (sizeof(T) == 8) asm volatile("" : "+d"(values[n % COUNT]));
    else asm volatile("" : "+f"(values[n % COUNT]));
  }
}
#endif

//: half
#ifndef TC_SIMULATOR
TC_INLINE float from_half_bits(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
TC_INLINE unsigned short to_half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
struct half {
  unsigned short bits;
  TC_INLINE float widened() const { return from_half_bits(bits); }
  template <class T> static TC_INLINE half nearest(T x) {
    return {to_half_bits(rounded_to_odd(x))};
  }
};

//: bfloat16
struct bfloat16 {
  unsigned short bits;
  TC_INLINE float widened() const { return __uint_as_float(unsigned(bits) << 16); }
  template <class T> static TC_INLINE bfloat16 nearest(T value) {
    float x = rounded_to_odd(value);
#if __CUDA_ARCH__ >= 800 && !defined(TC_SIMULATOR)
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
#else
    unsigned word = __float_as_uint(x);
    return {(unsigned short)(x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16)};
#endif
  }
};

//: cast
// From a float to an integer this truncates and saturates, and NaN gives 0.
template <class To, class From> TC_INLINE To cast(From x) {
  if constexpr (__is_class(From)) return cast<To>(x.widened());
  else if constexpr (__is_class(To)) return To::nearest(x);
  else if constexpr (!is_float<From> || is_float<To>) return To(x);
  else if constexpr (To(2) == To(1)) return x != 0;
  else {
    constexpr To greatest = To(~0ull >> (64 - 8 * sizeof(To) + is_signed<To>));
    constexpr To least = To(~greatest);
    return x >= From(greatest) ? greatest : x > From(least) ? To(x) : x == x ? least : To(0);
  }
}

//: infinity
template <class T> TC_INLINE T infinity() {
  if constexpr (__is_class(T)) return T::nearest(infinity<float>());
  else return T(__uint_as_float(0x7f800000));
}

//: nan
template <class T> TC_INLINE T nan() {
  if constexpr (__is_class(T)) return T::nearest(nan<float>());
  else return T(__uint_as_float(0x7fc00000));
}

//: move
// One load and one store, both aligned to BYTES.
#ifndef TC_SIMULATOR
template <int BYTES> TC_INLINE void move(void* to, const void* from) {
  static_assert(BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES == 16);
  if constexpr (BYTES == 16) *(uint4*)to = *(const uint4*)from;
  else if constexpr (BYTES == 8) *(uint2*)to = *(const uint2*)from;
  else if constexpr (BYTES == 4) *(unsigned*)to = *(const unsigned*)from;
  else *(unsigned short*)to = *(const unsigned short*)from;
}
#endif

//: prefetch
#ifndef TC_SIMULATOR
TC_INLINE void prefetch(const void* address) { asm volatile("prefetch.L2 [%0];" ::"l"(address)); }
#endif

//: Sum
struct Sum {
  static constexpr char symbol = '+';
  template <class T> static TC_INLINE T of(T a, T b) { return add(a, b); }
};

//: Product
struct Product {
  static constexpr char symbol = '*';
  template <class T> static TC_INLINE T of(T a, T b) { return mul(a, b); }
};

//: Min
struct Min {
  static constexpr char symbol = '<';
  template <class T> static TC_INLINE T of(T a, T b) { return min(a, b); }
};

//: Max
struct Max {
  static constexpr char symbol = '>';
  template <class T> static TC_INLINE T of(T a, T b) { return max(a, b); }
};

//: atomic
#ifndef TC_SIMULATOR
template <class Word> TC_INLINE Word peek(const Word* word) { return *(const volatile Word*)word; }
#endif
// Updates `*address` by compare-and-swap on the aligned word that holds it.
template <class R, class Word, class T> TC_INLINE void swap_in(T* address, T value) {
  int offset = sizeof(T) < 4 ? (unsigned long long)address % 4 : 0;
  Word* word = (Word*)((char*)address - offset);
  Word mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T)) << 8 * offset;
  for (Word old = peek(word);;) {
    Word part = (old & mask) >> 8 * offset;
    T element;
    memcpy(&element, &part, sizeof(T));
    element = R::of(element, value);
    memcpy(&part, &element, sizeof(T));
    Word updated = (old & ~mask) | part << 8 * offset, expected = old;
    if (updated == old || (old = atomicCAS(word, expected, updated)) == expected) return;
  }
}
template <class R, class T> TC_INLINE void atomic(T* address, T value) {
  using Long = unsigned long long;
  constexpr bool adds = R::symbol == '+' && sizeof(T) >= 4, whole = !is_float<T> && sizeof(T) >= 4;
  if constexpr (adds && is_float<T> && sizeof(T) == 4) {
    // In global memory atomicAdd takes subnormals for 0. Beside a larger term they are lost in
    // rounding anyway, and no sum with such a term is subnormal.
    if (value > -0x1p-100f && value < 0x1p-100f) return swap_in<R, unsigned>(address, value);
  }
  if constexpr (adds && whole && sizeof(T) == 8) atomicAdd((Long*)address, Long(value));
  else if constexpr (adds) atomicAdd(address, value);
  else if constexpr (R::symbol == '<' && whole) atomicMin(address, value);
  else if constexpr (R::symbol == '>' && whole) atomicMax(address, value);
  else if constexpr (sizeof(T) == 8) swap_in<R, Long>(address, value);
  else swap_in<R, unsigned>(address, value);
}

//: count_term
// Counts a term of a bucket. With the BUSY-th, the bucket takes the next slot, counted from 1.
template <int BUSY>
TC_INLINE void count_term(int& count, int& slot, int& used, long long* owners, const int* counts) {
  if (atomicAdd(&count, 1) != BUSY - 1) return;
  const int taken = atomicAdd(&used, 1);
  slot = taken + 1;
  owners[taken] = &count - counts;
}

//: reduce
// Reduces each run of WIDTH threads into its first. The whole block calls this together.
template <class R, int WIDTH, int THREADS, class T> TC_INLINE T reduce(T value, T* scratch) {
  static_assert(THREADS % WIDTH == 0);
  int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  if constexpr (32 % WIDTH == 0) {
    unsigned lanes = THREADS % 32 == 0 || thread < THREADS / 32 * 32 ? ~0u : ~(~0u << THREADS % 32);
#pragma unroll
    for (int step = WIDTH / 2; step > 0; step /= 2)
      value = R::of(value, T(__shfl_xor_sync(lanes, +value, step)));
  } else if constexpr (WIDTH % 32 == 0) {
    constexpr int WARPS = WIDTH / 32;
    int place = thread % WIDTH;
    value = reduce<R, 32, THREADS>(value, scratch);
    if (thread % 32 == 0) scratch[thread / 32] = value;
    __syncthreads();
    if (place < WARPS) value = scratch[thread / WIDTH * WARPS + place];
    __syncthreads();
#pragma unroll
    for (int step = 1; step < WARPS; step *= 2) {
      T other = T(__shfl_down_sync(~0u, +value, step));
      if (place + step < WARPS) value = R::of(value, other);
    }
  } else {
    int place = thread % WIDTH;
    scratch[thread] = value;
    __syncthreads();
#pragma unroll
    for (int step = 512; step > 0; step /= 2) {
      if (step >= WIDTH) continue;
      if (place < step && place + step < WIDTH)
        scratch[thread] = value = R::of(value, scratch[thread + step]);
      __syncthreads();
    }
  }
  return value;
}
template <class R, int WIDTH, int THREADS, class T>
TC_INLINE T reduce(T value, decltype(nullptr) = nullptr) {
  static_assert(32 % WIDTH == 0, "this width needs scratch memory");
  return reduce<R, WIDTH, THREADS>(value, (T*)nullptr);
}

//: dp4a
// c plus the dot product of four bytes with four bytes.
#ifndef TC_SIMULATOR
template <class A, class B> TC_INLINE int dp4a(const A* a, const B* b, int c) {
  unsigned x = *(const unsigned*)a, y = *(const unsigned*)b;
#define TC_DP4A(types) asm("dp4a." types " %0, %1, %2, %0;" : "+r"(c) : "r"(x), "r"(y))
  if constexpr (is_signed<A> && is_signed<B>) TC_DP4A("s32.s32");
  else if constexpr (is_signed<A>) TC_DP4A("s32.u32");
  else if constexpr (is_signed<B>) TC_DP4A("u32.s32");
  else TC_DP4A("u32.u32");
  return c;
}
#endif

//: mma
// The warp adds a 16 x K by K x 8 product to a 16 x 8 tile, K being 32 bytes of elements.
// With g = lane / 4 and t = lane % 4, and K counted in 4-byte words: word r of `a` is at row
// g + r % 2 * 8, column t + r / 2 * 4; word r of `b` is at row t + r * 4, column g; and c<r> is at
// row g + r / 2 * 8, column 2 * t + r % 2.
#ifndef TC_SIMULATOR
#define TC_MMA(shape, types, kind, a, b)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col." types                                    \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
               : kind(c0), kind(c1), kind(c2), kind(c3)                                       \
               : "r"(((const unsigned*)a)[0]), "r"(((const unsigned*)a)[1]),                  \
                 "r"(((const unsigned*)a)[2]), "r"(((const unsigned*)a)[3]),                  \
                 "r"(((const unsigned*)b)[0]), "r"(((const unsigned*)b)[1]))
template <class A, class B>
TC_INLINE void mma(int& c0, int& c1, int& c2, int& c3, const A* a, const B* b) {
  if constexpr (is_signed<A> && is_signed<B>) TC_MMA("m16n8k32", "s32.s8.s8.s32", "+r", a, b);
  else if constexpr (is_signed<A>) TC_MMA("m16n8k32", "s32.s8.u8.s32", "+r", a, b);
  else if constexpr (is_signed<B>) TC_MMA("m16n8k32", "s32.u8.s8.s32", "+r", a, b);
  else TC_MMA("m16n8k32", "s32.u8.u8.s32", "+r", a, b);
}
TC_INLINE void mma(float& c0, float& c1, float& c2, float& c3, const float* a, const float* b) {
  unsigned tf32[6];
#pragma unroll
  for (int r = 0; r < 6; ++r)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(tf32[r]) : "f"(r < 4 ? a[r] : b[r - 4]));
  TC_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f", tf32, (tf32 + 4));
}
#endif

//: mma if half
#ifndef TC_SIMULATOR
TC_INLINE void mma(float& c0, float& c1, float& c2, float& c3, const half* a, const half* b) {
  TC_MMA("m16n8k16", "f32.f16.f16.f32", "+f", a, b);
}
#endif

//: mma if bfloat16
#ifndef TC_SIMULATOR
TC_INLINE void mma(float& c0, float& c1, float& c2, float& c3, const bfloat16* a,
                   const bfloat16* b) {
  TC_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f", a, b);
}
#endif

//: load_matrices
// The warp loads COUNT 8 x 8 matrices of 2-byte elements. Lane 8 * m + i points at row i of matrix
// m. Word m of a lane's fragment gets row lane / 4, columns lane % 4 * 2 and the next.
#ifndef TC_SIMULATOR
template <int COUNT, bool TRANSPOSED>
TC_INLINE void load_matrices(void* fragment, const void* row) {
  static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4);
  unsigned *to = (unsigned*)fragment, from = __cvta_generic_to_shared(row);
#define TC_LDMATRIX(count, operands, ...)                                                     \
  if constexpr (COUNT == count && TRANSPOSED)                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 " operands          \
                 : __VA_ARGS__ : "r"(from) : "memory");                                       \
  else if constexpr (COUNT == count)                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".shared.b16 " operands                \
                 : __VA_ARGS__ : "r"(from) : "memory")
  TC_LDMATRIX(1, "{%0}, [%1];", "=r"(to[0]));
  TC_LDMATRIX(2, "{%0, %1}, [%2];", "=r"(to[0]), "=r"(to[1]));
  TC_LDMATRIX(4, "{%0, %1, %2, %3}, [%4];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]));
}
#endif

//: copy_async commit_copies wait_copies
// A copy has arrived once its thread has committed it, and has waited until only the N groups that
// it committed later are left. Other threads also need a barrier.
#ifndef TC_SIMULATOR
template <int BYTES> TC_INLINE void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  unsigned to = __cvta_generic_to_shared(shared);
  unsigned long long from = __cvta_generic_to_global(global);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else if constexpr (BYTES >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES)
                 : "memory");
  else
#endif
    move<BYTES>(shared, global);
}
TC_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int N> TC_INLINE void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
#endif
}
#endif
