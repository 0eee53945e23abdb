// What the traced formulas are made of. Where the result is rounded to a half type, the
// hardware's approximations are used: their error is a small fraction of that rounding.

template <class T>
constexpr bool is_approximate = same<T, float> && is_half<Result>;

// Convert a `Scalar` argument, which always travels as two doubles.
template <class T, class Scalar>
__forceinline__ T scalar_as(const Scalar& scalar) {
  if constexpr (is_complex<T>) return convert<T>(Complex<double>{scalar.real, scalar.imag});
  else return T(scalar.real);
}

// An addition that is never fused with a multiplication before it.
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

template <class T>
__forceinline__ T divide(T top, T bottom) {
  if constexpr (is_approximate<T>) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(bottom));
    return top * reciprocal;
  } else {
    return top / bottom;
  }
}

template <class T>
__forceinline__ T exponential(T z) {
  if constexpr (is_approximate<T>) return approximate_exp2(z * 1.44269504f);
  else return exp(z);
}

template <class T>
__forceinline__ T power_of_two(T z) {
  if constexpr (is_approximate<T>) return approximate_exp2(z);
  else return exp2(z);
}

template <class T>
__forceinline__ T at_least(T z, T bound) {
  if constexpr (same<T, float> && __CUDA_ARCH__ >= 800) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(bound));
    return z;
  } else {
    return z < bound ? bound : z;
  }
}

// Evaluate a polynomial, whose coefficients come from the highest power down.
template <class... Lower>
__forceinline__ float horner(float x, float highest, Lower... lower) {
  ((highest = fmaf(highest, x, lower)), ...);
  return highest;
}

// The normal distribution's mass beyond `distance`, which is at most 40.
//
// The approximations are weighted minimax fits of its log2, which keep falling past their ranges.
// Their relative error is 6e-6 up to 2, 7e-5 up to 5.5, and 2e-3 up to 9 in float16 or 13 in
// bfloat16. Past that the tail is too small for the result, even times a gate's other branch.
template <class T>
__forceinline__ T normal_tail(T distance) {
  if constexpr (!is_approximate<T>) return T(0.5) * erfc(distance * T(0.70710678118654752440));
  else if constexpr (same<Result, f16>)
    return approximate_exp2(horner(distance, -1.53130020e-6f, 5.56167142e-5f, -8.85757967e-4f,
                                   8.34859535e-3f, -5.36826588e-2f, -4.58687067e-1f, -1.15118265f,
                                   -1.f));
  else
    return approximate_exp2(horner(distance, -1.42031715e-9f, 1.17384858e-7f, -4.10847619e-6f,
                                   8.10868079e-5f, -1.01663911e-3f, 8.70880681e-3f, -5.41916281e-2f,
                                   -4.58361243e-1f, -1.15125017f, -1.f));
}
