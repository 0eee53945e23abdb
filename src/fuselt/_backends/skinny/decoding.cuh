// From codes to the half-precision terms that tensor cores take, exactly. A pair is two terms in
// one word.

// The bits of the number whose lowest bit counts 1: 1024 or 128. A code is ORed into that.
template <class T>
constexpr unsigned UNIT_EXPONENT = same<T, f16> ? 0x64006400 : 0x43004300;

template <class T>
__forceinline__ unsigned multiply_add_pairs(unsigned left, unsigned right, unsigned addend) {
  if constexpr (same<T, f16>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(addend));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(addend));
  return left;
}

template <class T>
__forceinline__ unsigned add_pairs(unsigned left, unsigned right) {
  return multiply_add_pairs<T>(left, same<T, f16> ? 0x3c003c00 : 0x3f803f80, right);
}

// Return the pair that takes a code, in the low bits of UNIT_EXPONENT, to `code - zero_point`.
template <class T>
__forceinline__ unsigned offset_for(unsigned zero_point) {
  return zero_point * 0x10001 | UNIT_EXPONENT<T> | 0x80008000;
}

// Return nibbles i and i + 4 of a word.
template <class T>
__forceinline__ unsigned pair_of_nibbles(unsigned word, int i, unsigned offset) {
  unsigned pair;  // (a & b) | c, which the compiler would make two instructions
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
      : "=r"(pair)
      : "r"(word >> 4 * i), "n"(UNIT_EXPONENT<T>));
  return add_pairs<T>(pair, offset);
}

// Return bytes 2 * i and 2 * i + 1 of a word.
template <class T, class Byte>
__forceinline__ unsigned pair_of_bytes(unsigned word, int i) {
  unsigned pair, in_high_bytes = __byte_perm(word, 0, i ? 0x3424 : 0x1404);
  if constexpr (same<Byte, e5m2>) {
    pair = in_high_bytes;
  } else if constexpr (same<Byte, e4m3> && __CUDA_ARCH__ >= 890) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(word >> 16 * i)));
  } else if constexpr (same<Byte, e4m3>) {
    // The same fields in a float16 are 256 times smaller. Only NaN's bits carry into 0x4000.
    unsigned size = in_high_bytes >> 1 & 0x3f803f80, is_nan = size + 0x00800080 & 0x40004000;
    pair =
        multiply_add_pairs<f16>(in_high_bytes & 0x80008000 | size | is_nan, 0x5c005c00, 0x80008000);
  } else {
    pair = __byte_perm(word ^ 0x80808080, UNIT_EXPONENT<f16>, i ? 0x5352 : 0x5150);
    pair = add_pairs<f16>(pair, offset_for<f16>(128));
  }
  if constexpr (same<T, f16>) return pair;
  unsigned low = __float_as_uint(from_f16_bits(pair)),
           high = __float_as_uint(from_f16_bits(pair >> 16));
  return __byte_perm(low, high, 0x7632);
}

// Return unit `index` of some words of codes. That of int4 has the order 0, 4, 1, 5, 2, 6, 3, 7.
template <class Byte, int N>
__forceinline__ Unit decode(const Vector<unsigned, N>& words, int index, unsigned offset = 0) {
  Vector<unsigned, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(Term) == 1) pairs.at[i] = words.at[4 * index + i];
    else if constexpr (same<Byte, int4_pair>)
      pairs.at[i] = pair_of_nibbles<Term>(words.at[index], i, offset);
    else pairs.at[i] = pair_of_bytes<Term, Byte>(words.at[2 * index + i / 2], i % 2);
  }
  return bit_cast<Unit>(pairs);
}

// Put a unit of `x` in the order that `decode` gives the weight's.
__forceinline__ Unit in_decoded_order(uint4 unit) {
  auto [x, y, z, w] = unit;
  if constexpr (IS_INT4)
    unit = {__byte_perm(x, z, 0x5410), __byte_perm(x, z, 0x7632), __byte_perm(y, w, 0x5410),
            __byte_perm(y, w, 0x7632)};
  return bit_cast<Unit>(unit);
}

// Return terms 2 * t and 2 * t + 1 of every 8, out of 32 codes. wgmma reads `x` in its own order,
// so the weight must follow.
template <class Byte, int N>
__forceinline__ Vector<unsigned, 4> decode_in_order(const Vector<unsigned, N>& words, int t,
                                                    unsigned offset) {
  Vector<unsigned, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (same<Byte, int4_pair>)
      pairs.at[i] =
          pair_of_nibbles<Term>(__byte_perm(words.at[i], 0, 0x4440 + t) * 0x1001, 0, offset);
    else
      pairs.at[i] = pair_of_bytes<Term, Byte>(
          __byte_perm(words.at[2 * i], words.at[2 * i + 1], 0x10 + 0x22 * t), 0);
  }
  return pairs;
}
