// Element types and conversions. No CUDA header is included, so NVRTC alone can build this.

using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;

struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};
struct e4m3 {
  unsigned char bits;
};
struct e5m2 {
  unsigned char bits;
};
struct int4_pair {  // two unsigned 4-bit values, the first in the low nibble
  unsigned char bits;
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imag;
  Complex operator+(Complex other) const { return {real + other.real, imag + other.imag}; }
  Complex operator*(Complex other) const {
    return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
  }
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <bool IS_FIRST, class First, class Second>
auto first_or_second() {
  if constexpr (IS_FIRST) return First{};
  else return Second{};
}
template <bool IS_FIRST, class First, class Second>
using Choose = decltype(first_or_second<IS_FIRST, First, Second>());
template <class T>
constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T>
constexpr bool is_float8 = same<T, e4m3> || same<T, e5m2>;
template <class T>
constexpr bool is_complex = false;
template <class T>
constexpr bool is_complex<Complex<T>> = true;

__forceinline__ float from_f16_bits(unsigned short bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

// Convert a half-precision or FP8 value to float, exactly. Other types are returned unchanged.
template <class T>
__forceinline__ auto widen(T value) {
  if constexpr (same<T, f16>) {
    return from_f16_bits(value.bits);
  } else if constexpr (same<T, bf16>) {
    return __uint_as_float(unsigned(value.bits) << 16);
  } else if constexpr (same<T, e5m2>) {
    return from_f16_bits(value.bits << 8);
  } else if constexpr (same<T, e4m3>) {
    // Placed in a float16, the same exponent and mantissa give a value 256 times smaller, even for
    // subnormals.
    unsigned magnitude = value.bits & 0x7f;
    unsigned bits = (value.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7);
    return 256 * from_f16_bits(bits);
  } else {
    return value;
  }
}

// Round to FP8 as `cvt.rn.satfinite` does, for GPUs that lack that instruction.
template <class T>
__forceinline__ unsigned float8_bits(float value) {
  constexpr int DROPPED = same<T, e4m3> ? 20 : 21, BIAS = same<T, e4m3> ? 7 : 15;
  float size = fminf(fabsf(value), same<T, e4m3> ? 448 : 57344);
  // Adding and then subtracting `large` rounds `size` to the FP8 format's precision. The
  // multiplication then changes the exponent's bias from float32's to the FP8 format's.
  float large = __uint_as_float(max(__float_as_uint(size) >> 23, 128u - BIAS) + DROPPED << 23);
  float rebased = __fsub_rn(__fadd_rn(size, large), large) * __uint_as_float(BIAS << 23);
  return value != value ? 0x7f
                        : __float_as_uint(value) >> 31 << 7 | __float_as_uint(rebased) >> DROPPED;
}

// Round two values to nearest even and pack them into one word, with `low` in the low bits.
// Conversions to FP8 saturate.
template <class T>
__forceinline__ unsigned narrow_pair(float low, float high) {
  unsigned pair;
  if constexpr (is_float8<T> && __CUDA_ARCH__ < 890) {
    pair = float8_bits<T>(low) | float8_bits<T>(high) << 8;
  } else if constexpr (is_float8<T>) {
    unsigned short bytes;
    if constexpr (same<T, e4m3>)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    pair = bytes;
  } else if constexpr (__CUDA_ARCH__ >= 800 && same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (__CUDA_ARCH__ >= 800) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    auto narrow = [](float value) -> unsigned {
      if constexpr (same<T, f16>) {
        unsigned short bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
      } else {
        unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      }
    };
    pair = narrow(low) | narrow(high) << 16;
  }
  return pair;
}

template <class To, class From>
__forceinline__ To convert(From value) {
  if constexpr (same<To, From>) {
    return value;
  } else if constexpr (is_complex<To>) {
    using Part = decltype(To::real);
    if constexpr (is_complex<From>) return {Part(value.real), Part(value.imag)};
    else return {convert<Part>(value), Part(0)};
  } else if constexpr (same<To, f16> && same<From, double>) {
    f16 narrow;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(narrow.bits) : "d"(value));
    return narrow;
  } else if constexpr (is_half<To> || is_float8<To>) {
    return {decltype(To::bits)(narrow_pair<To>(float(widen(value)), 0))};
  } else {
    return To(widen(value));
  }
}

// Multiply an accumulator by two scales. The smaller scale is applied first, because applying the
// larger one first could overflow even when the final result is finite.
template <class T>
__forceinline__ T times_both(T sum, T first, T second) {
  bool is_in_order = fabs(first) < fabs(second);
  return sum * (is_in_order ? first : second) * (is_in_order ? second : first);
}

// Return `value` from the lane whose index is this lane's XOR `bits`. The whole warp must call
// this.
template <class T>
__forceinline__ T shuffle_xor(T value, int bits) {
  if constexpr (is_complex<T>) {
    return {shuffle_xor(value.real, bits), shuffle_xor(value.imag, bits)};
  } else {
    return __shfl_xor_sync(~0u, value, bits);
  }
}

// Consecutive elements of one row, held in registers.
template <class T, int N>
struct Vector {
  T at[N];
};

template <class To, class From>
__forceinline__ To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Return `value` with `change` applied to each of its 32-bit words, as a shuffle of a struct needs.
template <class T, class Change>
__forceinline__ T by_words(const T& value, Change change) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words.at[i] = change(words.at[i]);
  return bit_cast<T>(words);
}

template <class To, class From, int N>
__forceinline__ Vector<To, N> convert_all(const Vector<From, N>& values) {
  Vector<To, N> result;
  if constexpr ((is_half<To> || is_float8<To>) && same<From, float> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      unsigned pair = narrow_pair<To>(values.at[i], values.at[i + 1]);
      memcpy(&result.at[i], &pair, 2 * sizeof(To));
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result.at[i] = convert<To>(values.at[i]);
  }
  return result;
}
