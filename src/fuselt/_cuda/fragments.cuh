// Using one tensor-core product's results as the left operand of the next, without leaving the
// registers.
//
// In the accumulators of mma.sync and of wgmma, lane 4 * g + t holds columns 2 * t and 2 * t + 1 of
// every eight, in rows g and g + 8. A left operand has the same layout along K, so no lane needs
// another's values. float32 is multiplied as three bfloat16 parts; see bfloat16_parts.cuh.

#include "bfloat16_parts.cuh"

template <class T>
constexpr int part_count = same<T, float> ? 3 : 1;

// The type in which the tensor cores take T.
template <class T>
using PartOf = Choose<same<T, float>, bf16, T>;

// Return two values that are neighbours along K, as one word for each part.
template <class T>
__forceinline__ Vector<u32, part_count<T>> pair_in_parts(T first, T second) {
  if constexpr (same<T, float>) return exact_parts(first, second);
  else return {bit_cast<u32>(Vector<T, 2>{first, second})};
}

// A lane's share of a left operand of 16 rows by 16 along K.
template <class T>
struct LeftFragment {
  Vector<u32, 4> parts[part_count<T>];

  // `upper` and `lower` point to the lane's four values in rows g and g + 8.
  template <class Value>
  static __forceinline__ LeftFragment of(const Value* upper, const Value* lower) {
    LeftFragment fragment;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Value* pair = (word % 2 ? lower : upper) + word / 2 * 2;
      auto words = pair_in_parts(convert<T>(pair[0]), convert<T>(pair[1]));
#pragma unroll
      for (int part = 0; part < part_count<T>; ++part)
        fragment.parts[part].at[word] = words.at[part];
    }
    return fragment;
  }
};
