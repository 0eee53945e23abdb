// Sine and cosine for generated activation code, which calls them on the `angles` object that
// `with_angles` passes to it.
//
// CUDA's sin and cos branch to a slow path for huge arguments, and a branch at every element stops
// the compiler from interleaving neighbouring elements. So in float32 the
// activation first runs with a branch-free argument reduction, and runs again with an exact one
// only if some argument exceeded LARGEST_QUICK. The results are within 2 ulp of float32. The
// exception is very near a zero of the function beyond LARGEST_QUICK, where the absolute error is
// under 1e-12.

struct PlainAngles {
  template <class T>
  __forceinline__ T sine(T x) const {
    return sin(x);
  }
  template <class T>
  __forceinline__ T cosine(T x) const {
    return cos(x);
  }
};

template <bool TAKES_HUGE>
struct HalfTurnAngles {
  static constexpr float LARGEST_QUICK = 1e5f;
  float largest = 0;

  __forceinline__ float sine(float x) { return shifted_sine<false>(x); }
  __forceinline__ float cosine(float x) { return shifted_sine<true>(x); }

  // Reduce x (or x + pi / 2 if IS_SHIFTED) by the nearest multiple of pi, and return the remainder.
  // The lowest bit of `odd` receives that multiple's parity.
  template <bool IS_SHIFTED>
  static __forceinline__ float quick_rest(float x, unsigned& odd) {
    constexpr float ROUNDER = 0x1.8p23f, INVERSE_PI = 0.318309886f;
    float rounded = IS_SHIFTED ? fmaf(x, INVERSE_PI, 0.5f) + ROUNDER : fmaf(x, INVERSE_PI, ROUNDER);
    float turns = IS_SHIFTED ? rounded - ROUNDER - 0.5f : rounded - ROUNDER;
    odd = __float_as_uint(rounded);
    return fmaf(turns, 3.43024902e-15f, fmaf(turns, 8.74227766e-8f, fmaf(turns, -3.14159274f, x)));
  }

  // Like `quick_rest`, but for arguments of any size. PIECES adds up to 1 / pi, and each piece has
  // 29 bits, so that its product with x is exact in float64.
  template <bool IS_SHIFTED>
  static __forceinline__ float exact_rest(float x, unsigned& odd) {
    constexpr double PIECES[] = {0x1.45f306cp-2,  0x1.c9c882ap-30,  0x1.4fe13aap-60,
                                 0x1.e8fa9a6p-88, 0x1.dc0db62p-117, 0x1.2b32788p-146,
                                 0x1.c820ff2p-176};
    double turns = IS_SHIFTED ? 0.5 : 0;
#pragma unroll
    for (double piece : PIECES) turns += fma(-2., rint(x * (piece / 2)), x * piece);
    odd = __double2int_rn(turns);
    return (turns - rint(turns)) * 3.141592653589793;
  }

  template <bool IS_SHIFTED>
  __forceinline__ float shifted_sine(float x) {
    unsigned odd;
    float size = fabsf(x);
    largest = fmaxf(largest, size);
    float rest = TAKES_HUGE && size > LARGEST_QUICK ? exact_rest<IS_SHIFTED>(size, odd)
                                                    : quick_rest<IS_SHIFTED>(size, odd);
    float square = rest * rest;
    float tail =
        square * horner(square, 2.62065464e-6f, -1.98178241e-4f, 8.33320245e-3f, -0.166666657f);
    unsigned sign = odd << 31 ^ __float_as_uint(rest) ^ (IS_SHIFTED ? 0 : __float_as_uint(x));
    // The polynomial can pass 1 by an ulp, which would make NaN of `sqrt(1 - sin(z) ** 2)`.
    return copysignf(at_most(fabsf(fmaf(rest, tail, rest)), 1.f), __uint_as_float(sign));
  }
};

template <class Formula>
__forceinline__ void with_angles(Formula formula) {
  if constexpr (same<Work, float>) {
    HalfTurnAngles<false> quick;
    formula(quick);
    HalfTurnAngles<true> any;
    if (quick.largest > quick.LARGEST_QUICK) formula(any);
  } else {
    PlainAngles plain;
    formula(plain);
  }
}
