// The device functions that the generated epilogue and activation code calls. That code computes in
// the type `Work`, and the output has the type `Result`.
//
// When `Result` is float16 or bfloat16, the built-in activations use the `quick_` functions'
// hardware approximations, whose error is a small fraction of the output's rounding error. A user's
// activation may magnify any error, so the functions that it calls keep float32's accuracy and
// range.

template <class T>
constexpr bool is_approximate = same<T, float> && is_half<Result>;

// Convert a `Scalar` kernel argument to T. A `Scalar` is always passed as two doubles.
template <class T, class Scalar>
__forceinline__ T scalar_as(const Scalar& scalar) {
  if constexpr (is_complex<T>) return convert<T>(Complex<double>{scalar.real, scalar.imag});
  else return T(scalar.real);
}

// An addition that the compiler never fuses with a preceding multiplication into an FMA.
template <class T>
__forceinline__ T add(T left, T right) {
  if constexpr (is_complex<T>) return {add(left.real, right.real), add(left.imag, right.imag)};
  else if constexpr (same<T, float>) return __fadd_rn(left, right);
  else return __dadd_rn(left, right);
}

template <class T>
__forceinline__ T multiply_add(T left, T right, T addend) {
  if constexpr (is_complex<T>) return add(addend, left * right);
  else return fma(left, right, addend);
}

__forceinline__ float approximate_exp2(float z) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z));
  return power;
}

// Divide by a number that is at least 1. In float32 this is within 1.5 ulp. IEEE division would
// have a branch, which stops the compiler from interleaving the elements.
template <class T>
__forceinline__ T quick_divide(T top, T bottom) {
  if constexpr (same<T, float>) {
    float reciprocal;
    if constexpr (is_approximate<T>)
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(bottom));
    else asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(bottom));
    return top * reciprocal;
  } else {
    return top / bottom;
  }
}

template <class T>
__forceinline__ T quick_exp(T z) {
  if constexpr (is_approximate<T>) return approximate_exp2(z * 1.44269504f);
  else return exp(z);
}

template <class T>
__forceinline__ T quick_exp2(T z) {
  if constexpr (is_approximate<T>) return approximate_exp2(z);
  else return exp2(z);
}

// Divide. For a half-precision output this uses a branch-free division that is within 2 ulp.
template <class T>
__forceinline__ T quotient(T top, T bottom) {
  if constexpr (is_approximate<T>) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(top) : "f"(bottom));
    return top;
  } else {
    return top / bottom;
  }
}

// `at_least` and `at_most` are a maximum and a minimum that return NaN if either argument is NaN.
template <class T>
__forceinline__ T at_least(T z, T bound) {
  if constexpr (same<T, float> && __CUDA_ARCH__ >= 800) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(bound));
    return z;
  } else {
    return z < bound || bound != bound ? bound : z;
  }
}

template <class T>
__forceinline__ T at_most(T z, T bound) {
  if constexpr (same<T, float> && __CUDA_ARCH__ >= 800) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(bound));
    return z;
  } else {
    return z > bound || bound != bound ? bound : z;
  }
}

template <class T>
__forceinline__ T log_add_exp(T a, T b) {
  return at_least(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b)));
}

// `compress_range` and its inverse `expand_range` let a float16 store magnitudes from 2^-28 to
// 2^30, and smaller ones more coarsely. Magnitudes from 2^-12 to 2^14 are unchanged. Outside that
// interval, each stored octave represents eight octaves, with bfloat16's precision: a float's bit
// pattern is nearly its logarithm, so dividing the pattern by 8 nearly takes an eighth root. The
// two constants make 2^-12 and 2^14 map to themselves.
constexpr int LOW_RANGE_START = 7 * (127 - 12) << 20, HIGH_RANGE_START = 7 * (127 + 14) << 20;

__forceinline__ float compress_range(float x) {
  int root = __float_as_int(fabsf(x)) >> 3;
  float size = at_most(fabsf(x), __int_as_float(root + HIGH_RANGE_START));
  return copysignf(at_least(size, __int_as_float(root + LOW_RANGE_START)), x);
}

__forceinline__ float expand_range(float x) {
  float size = fabsf(x);
  unsigned root = __float_as_int(size) - (size < 1 ? LOW_RANGE_START : HIGH_RANGE_START);
  bool is_compressed = (size > 0 && size < 0x1p-12f) || (size > 0x1p14f && isfinite(size));
  return is_compressed ? copysignf(__uint_as_float(root << 3), x) : x;
}

// Evaluate a polynomial in x. The coefficients are ordered from the highest power to the lowest.
template <class... Lower>
__forceinline__ float horner(float x, float highest, Lower... lower) {
  ((highest = fmaf(highest, x, lower)), ...);
  return highest;
}

#include "normal_tail.cuh"
#include "trigonometry.cuh"
