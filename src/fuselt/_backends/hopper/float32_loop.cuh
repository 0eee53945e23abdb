// The consumers' main loop for float32, on the bfloat16 parts of float32_split.cuh.
//
// Of the nine products of three parts by three, the six largest are summed. The other three are
// each under 2^-24 of the whole. With two parts, three of the four products are summed. Tensor
// cores truncate their running sum, so the smallest products go first, and each stage's sum is then
// added to a second set of accumulators with proper rounding.

#include "float32_split.cuh"

constexpr float UNSCALE = 1 / (PART_SCALE * PART_SCALE), LARGEST_FLOAT = 0x1.fffffep127f;

// Issue and commit the products of one stage, which overwrite `sums`.
template <class Sums>
__forceinline__ void start_part_products(Sums& sums, Parts (&a)[WGMMA_STEPS], u32 b) {
  // Without this the compiler would finish the split between the wgmma instructions.
#pragma unroll
  for (Parts& parts : a)
#pragma unroll
    for (auto& part : parts.of) pin(part.at);
  fence_for_products();
#pragma unroll
  for (int order = PARTS - 1; order >= 0; --order)
#pragma unroll
    for (int i = 0; i <= order; ++i)
#pragma unroll
      for (int step = 0; step < WGMMA_STEPS; ++step)
        wgmma(sums, a[step].of[i], part_descriptor(b, order - i, step),
              order < PARTS - 1 || i > 0 || step > 0);
  commit_products();
}

// Return true if any of the sums is not finite, and also for some that are merely large. This tests
// two of them with each instruction.
template <int N>
__forceinline__ bool may_be_non_finite(const float (&sums)[N]) {
  float probes[4] = {};
#pragma unroll
  for (int i = 0; i < N / 2; ++i) probes[i % 4] = fmaf(sums[2 * i], sums[2 * i + 1], probes[i % 4]);
  return !isfinite((probes[0] + probes[1]) + (probes[2] + probes[3]));
}

// Wherever a stage's sum is not finite, replace it with zero, and add the same terms to `totals`
// with float32 FMAs instead. So infinities and NaN fall where IEEE puts them, and huge values do
// not overflow early. A total that is already NaN cannot change, which keeps data full of NaN fast.
template <int N>
__forceinline__ void redo_non_finite(float (&sums)[N], float (&totals)[N], int stage, int top) {
  Float32Tile<A_IS_K_MAJOR> a{stage};
  Float32Tile<B_IS_K_MAJOR> b{stage + A_BYTES};
#pragma unroll
  for (int first = 0; first < N; first += 4) {  // two rows by two columns
    auto is_due = [&](int i) {
      return !(fabsf(sums[first + i]) <= LARGEST_FLOAT) & (totals[first + i] == totals[first + i]);
    };
    if (!(is_due(0) | is_due(1) | is_due(2) | is_due(3))) continue;
    int row = top + lane() / 4, column = 2 * first + lane() % 4 * 2;
    float exact[4] = {};
#pragma unroll 1
    for (int k = 0; k < TILE_K; k += 4) {
      Vector<float, 4> rows[] = {a.four_at(row, k), a.four_at(row + 8, k)};
      Vector<float, 4> columns[] = {b.four_at(column, k), b.four_at(column + 1, k)};
#pragma unroll
      for (int i = 0; i < 16; ++i)
        exact[i % 4] = fmaf(rows[i / 2 % 2].at[i / 4], columns[i % 2].at[i / 4], exact[i % 4]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (is_due(i)) totals[first + i] += exact[i], sums[first + i] = 0;
  }
}

// The main loop for the warp's 16 rows of a tile, which start at row `top`. `turn` is the number of
// the block's tiles that come before this one.
template <class Sums>
__forceinline__ void multiply_float32(int steps, int turn, int top, Sums& totals) {
  Ring ring(u64(turn) * steps);
  PartRing parts(u64(turn) * steps);
  Sums sums;
#pragma unroll
  for (auto& total : totals) total = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance(), parts.advance()) {
    ring.wait_until_full();
    Parts a[WGMMA_STEPS];
#pragma unroll
    for (int i = 0; i < WGMMA_STEPS; ++i) a[i] = split_a({ring.stage_offset()}, top, i);
    parts.wait_until_full();
    start_part_products(sums, a, parts.stage_address());
    wait_for_sums(sums);
    parts.release();
    if (__builtin_expect(may_be_non_finite(sums), false))
      redo_non_finite(sums, totals, ring.stage_offset(), top);
    __syncwarp();
    ring.release_in_cluster();
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) totals[i] = fmaf(sums[i], UNSCALE, totals[i]);
  }
}
