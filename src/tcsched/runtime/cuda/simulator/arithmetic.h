// CUDA's math library and arithmetic intrinsics. The approximate ones are exact here.

#define SIM_P1(T) T a
#define SIM_P2(T) T a, T b
#define SIM_P3(T) T a, T b, T c
#define SIM_P4(T) T a, T b, T c, T d
#define SIM_A1 a
#define SIM_A2 a, b
#define SIM_A3 a, b, c
#define SIM_A4 a, b, c, d

// The template takes integers and mixed types, for which the other two would be ambiguous.
#define SIM_OVERLOADS(name, n)                                             \
  SIM_INLINE float name(SIM_P##n(float)) { return name##f(SIM_A##n); }     \
  template <class... T> SIM_INLINE double name(T... x) { return name(double(x)...); }
#define SIM_FROM_C(name, n)                     \
  extern "C" double name(SIM_P##n(double));     \
  extern "C" float name##f(SIM_P##n(float));    \
  SIM_OVERLOADS(name, n)
#define SIM_OWN(name, n)                                                   \
  namespace sim { double name(SIM_P##n(double)); }                         \
  SIM_INLINE double name(SIM_P##n(double)) { return sim::name(SIM_A##n); } \
  SIM_INLINE float name##f(SIM_P##n(float)) { return sim::name(SIM_A##n); } \
  SIM_OVERLOADS(name, n)

SIM_FROM_C(acos, 1) SIM_FROM_C(acosh, 1) SIM_FROM_C(asin, 1) SIM_FROM_C(asinh, 1)
SIM_FROM_C(atan, 1) SIM_FROM_C(atanh, 1) SIM_FROM_C(cbrt, 1) SIM_FROM_C(ceil, 1)
SIM_FROM_C(cos, 1) SIM_FROM_C(cosh, 1) SIM_FROM_C(erf, 1) SIM_FROM_C(erfc, 1)
SIM_FROM_C(exp, 1) SIM_FROM_C(exp10, 1) SIM_FROM_C(exp2, 1) SIM_FROM_C(expm1, 1)
SIM_FROM_C(fabs, 1) SIM_FROM_C(floor, 1) SIM_FROM_C(j0, 1) SIM_FROM_C(j1, 1)
SIM_FROM_C(lgamma, 1) SIM_FROM_C(log, 1) SIM_FROM_C(log10, 1) SIM_FROM_C(log1p, 1)
SIM_FROM_C(log2, 1) SIM_FROM_C(logb, 1) SIM_FROM_C(nearbyint, 1) SIM_FROM_C(rint, 1)
SIM_FROM_C(round, 1) SIM_FROM_C(sin, 1) SIM_FROM_C(sinh, 1) SIM_FROM_C(sqrt, 1)
SIM_FROM_C(tan, 1) SIM_FROM_C(tanh, 1) SIM_FROM_C(tgamma, 1) SIM_FROM_C(trunc, 1)
SIM_FROM_C(y0, 1) SIM_FROM_C(y1, 1) SIM_FROM_C(atan2, 2) SIM_FROM_C(copysign, 2)
SIM_FROM_C(fdim, 2) SIM_FROM_C(fmax, 2) SIM_FROM_C(fmin, 2) SIM_FROM_C(fmod, 2)
SIM_FROM_C(hypot, 2) SIM_FROM_C(nextafter, 2) SIM_FROM_C(pow, 2) SIM_FROM_C(remainder, 2)
SIM_FROM_C(fma, 3)
SIM_OWN(cospi, 1) SIM_OWN(sinpi, 1) SIM_OWN(cyl_bessel_i0, 1) SIM_OWN(cyl_bessel_i1, 1)
SIM_OWN(erfcx, 1) SIM_OWN(erfinv, 1) SIM_OWN(erfcinv, 1) SIM_OWN(normcdf, 1)
SIM_OWN(normcdfinv, 1) SIM_OWN(rcbrt, 1) SIM_OWN(rsqrt, 1) SIM_OWN(rhypot, 2)
SIM_OWN(norm3d, 3) SIM_OWN(rnorm3d, 3) SIM_OWN(norm4d, 4) SIM_OWN(rnorm4d, 4)

extern "C" {
double ldexp(double, int), frexp(double, int*), modf(double, double*);
float ldexpf(float, int), frexpf(float, int*), modff(float, float*);
void sincos(double, double*, double*), sincosf(float, float*, float*);
long lrintf(float), lroundf(float), labs(long);
long long llrintf(float), llroundf(float), llabs(long long);
}

template <class T> SIM_INLINE bool isnan(T x) { return x != x; }
template <class T> SIM_INLINE bool isinf(T x) { return __builtin_isinf(x); }
template <class T> SIM_INLINE bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> SIM_INLINE bool signbit(T x) { return __builtin_signbit(x); }
template <class T> SIM_INLINE auto abs(T x) { return x <= 0 ? 0 - x : +x; }
template <class A, class B> SIM_INLINE auto min(A a, B b) { return b < a || a != a ? +b : +a; }
template <class A, class B> SIM_INLINE auto max(A a, B b) { return b > a || a != a ? +b : +a; }

#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __sincosf sincosf
#define __powf powf
#define __fmaf_rn fmaf
#define __fma_rn fma
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define __fdividef __fdiv_rn
#define fdividef __fdiv_rn
#define __fadd_rn(a, b) (float(a) + float(b))
#define __fsub_rn(a, b) (float(a) - float(b))
#define __fmul_rn(a, b) (float(a) * float(b))
#define __fdiv_rn(a, b) (float(a) / float(b))
#define __frcp_rn(x) (1 / float(x))
#define __dadd_rn(a, b) (double(a) + double(b))
#define __dmul_rn(a, b) (double(a) * double(b))
#define __saturatef(x) fminf(fmaxf(x, 0), 1)

#define __float_as_int sim::bits_as<int, float>
#define __float_as_uint sim::bits_as<unsigned, float>
#define __int_as_float sim::bits_as<float, int>
#define __uint_as_float sim::bits_as<float, unsigned>
#define __double_as_longlong sim::bits_as<long long, double>
#define __longlong_as_double sim::bits_as<double, long long>
#define __int2float_rn(x) float(int(x))
#define __uint2float_rn(x) float(unsigned(x))
#define __double2float_rn(x) float(x)
#define __double2float_rz(x) sim::toward_zero(double(x))
#define __ll2float_rz(x) sim::toward_zero((long long)(x))
#define __ull2float_rz(x) sim::toward_zero((unsigned long long)(x))
#define __float2int_rn(x) __float2int_rz(rintf(x))
#define __float2int_rd(x) __float2int_rz(floorf(x))
#define __float2int_ru(x) __float2int_rz(ceilf(x))
SIM_INLINE int __float2int_rz(float x) {
  return x != x ? 0 : int(fmin(fmax(x, -0x1p31), 0x1p31 - 1));
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
SIM_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
SIM_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
SIM_INLINE int __mulhi(int a, int b) { return (long long)a * b >> 32; }
SIM_INLINE unsigned __umulhi(unsigned a, unsigned b) { return sim::Word(a) * b >> 32; }
SIM_INLINE unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
SIM_INLINE int __dp4a(int a, int b, int c) {
  for (int at = 0; at < 32; at += 8) c += (signed char)(a >> at) * (signed char)(b >> at);
  return c;
}
SIM_INLINE unsigned __dp4a(unsigned a, unsigned b, unsigned c) {
  for (int at = 0; at < 32; at += 8) c += (a >> at & 255) * (b >> at & 255);
  return c;
}
