// The slow path of float32_loop.cuh, for a stage whose sum on the tensor cores is not finite.
//
// Either an operand is an infinity or NaN, which the parts cannot represent, or a huge value has
// overflowed because the parts are scaled. The same terms are then summed with float32 FMAs, from
// the stage that is still in shared memory. So infinities and NaN fall where IEEE puts them.

#include "float32_tiles.cuh"

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;

// Return true unless presplit.cu has found that all of `b` is safe from overflow.
__forceinline__ bool may_b_overflow(const Arguments& p) {
  if (!IS_PRESPLIT || !IS_EXACT) return true;
  u32 flags = 0;
#pragma unroll 4
  for (int i = lane(); i < int(p.unsafe_bytes) / 16; i += 32) {
    uint4 words = reinterpret_cast<const uint4*>(p.unsafe)[i];
    flags |= words.x | words.y | words.z | words.w;
  }
  return __any_sync(~0u, flags);
}

// Return true if the warp's high parts of `a` hold a NaN, or a value whose square overflows. This
// takes a third of the instructions that testing the sums does.
__forceinline__ bool may_a_overflow(const Parts (&a)[WGMMA_STEPS]) {
  u32 squares = 0;
#pragma unroll
  for (const Parts& parts : a)
#pragma unroll
    for (u32 pair : parts.of[0].at)
      asm("fma.rn.bf16x2 %0, %1, %1, %0;" : "+r"(squares) : "r"(pair));
  asm("sub.bf16x2 %0, %0, %0;" : "+r"(squares));  // this is zero only if both are finite
  return __any_sync(~0u, squares);
}

// Make every total NaN in each of the lane's two rows that has a NaN in this stage of `a`. Data
// with missing values then needs no sums at all. `top` is the warp's first row.
template <int N>
__forceinline__ void spread_nan(TileA a, int top, float (&totals)[N]) {
  int row = top + lane() / 4;
  bool has_nan[2] = {};
#pragma unroll 1
  for (int k = 0; k < STAGE_K; k += 8)
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (float value : a.eight_at(row + 8 * half, k).at) has_nan[half] |= value != value;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (has_nan[i / 2 % 2]) totals[i] = __uint_as_float(0x7FFFFFFF);
}

// Replace each sum that is not finite with zero, and add its terms to the total instead. `top` is
// the warp's first row.
template <int N>
__forceinline__ void redo_non_finite(TileA a, TileB b, int top, float (&sums)[N],
                                     float (&totals)[N]) {
  int row = top + lane() / 4;
#pragma unroll
  for (int first = 0; first < N; first += 4) {  // two rows by two columns
    auto is_due = [&](int i) {                  // a total that is already NaN cannot change
      return !(fabsf(sums[first + i]) <= LARGEST_FLOAT) & (totals[first + i] == totals[first + i]);
    };
    if (!(is_due(0) | is_due(1) | is_due(2) | is_due(3))) continue;
    float exact[2][2] = {};
    // Each step takes 8 of K for one column, and then swaps the two columns' sums. That keeps the
    // loop small, since the kernel has a copy of it for every pair of columns.
#pragma unroll 1
    for (int step = 0; step < 2 * STAGE_K / 8; ++step) {
      Eight column = b.eight_at(2 * first + lane() % 4 * 2 + step % 2, step / 2 * 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Eight values = a.eight_at(row + 8 * half, step / 2 * 8);
        float sum = exact[half][0];
#pragma unroll
        for (int i = 0; i < 8; ++i) sum = fmaf(values.at[i], column.at[i], sum);
        exact[half][0] = exact[half][1], exact[half][1] = sum;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (is_due(i)) totals[first + i] += exact[i / 2][i % 2], sums[first + i] = 0;
  }
}
