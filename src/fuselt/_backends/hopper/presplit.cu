// Split all of `b` into bfloat16 parts before the product, in the layout of float32_parts.cuh. Each
// row of `p.parts` holds one group of 8 rows of `b`, stage after stage. Each warp makes one group's
// stage, and whatever lies outside `b` becomes zero. With a gated activation, each of the two
// halves of N starts a new group.
//
// Each block also writes one byte of `p.unsafe`, which is set if it has seen a value that could
// make a sum non-finite. The product can then skip most of its checks for such sums.
//
// A complex `b` is split as the real matrix of twice its size in which each element u + iv has
// become [[u, -v], [v, u]]; see complex.py.
//
// Upper-case names and types that no header declares are set at compile time by presplit.py.

#include "float32_parts.cuh"
#include "matrix.cuh"

// `p.extent` has the shape of one half of `b`.
__forceinline__ Eight load(const Arguments& p, i64 batch, int branch, int row, i64 k) {
  constexpr int WIDTH = IS_COMPLEX ? 4 : 8;
  using Element = Choose<IS_COMPLEX, Complex<float>, float>;
  i64 source_row = row >> IS_COMPLEX, column = k >> IS_COMPLEX;
  if (source_row >= p.extent.rows || column >= p.extent.columns) return {};
  Row at(p.extent, batch, branch * p.extent.rows + source_row);
  auto given = convert_all<Element>(read<Source, WIDTH>(p.b, at, column, p.extent.columns));
  Eight values = bit_cast<Eight>(given);
  if constexpr (IS_COMPLEX) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float real = values.at[i], imag = values.at[i + 1];
      values.at[i] = row % 2 ? imag : real, values.at[i + 1] = row % 2 ? real : -imag;
    }
  }
  return values;
}

KERNEL(Arguments p) {
  // Consecutive warps follow the order of `b` in memory.
  u32 warp = blockIdx.x * blockDim.y + threadIdx.y, groups = p.groups, steps = p.steps;
  u32 group = p.goes_down ? warp % groups : warp / steps;
  u32 step = p.goes_down ? warp / groups : warp % steps;
  int row = threadIdx.x % 8, k = threadIdx.x / 8 * 8, branch = group >= p.branch_groups;
  wait_for_previous_kernel();
  bool exists = group < groups && step < steps, is_unsafe = false;
  for (i64 batch = blockIdx.y; exists && batch < p.extent.batches; batch += gridDim.y) {
    int top = (group - branch * p.branch_groups) * 8;
    Eight values = load(p, batch, branch, top + row, i64(step) * STAGE_K + k);
    Parts parts = Parts::of_b(values);
    if constexpr (IS_EXACT) parts.keep_unsplittable(values);
    parts.store(row_start(p.parts, Row(p.extent, batch, group)) + i64(step) * GROUP_BYTES, row, k);
#pragma unroll
    for (float value : values.at) is_unsafe |= !(fabsf(value) < SAFE_SCALED_B / PART_SCALE);
  }
  is_unsafe = __syncthreads_or(is_unsafe);
  if (threadIdx.x + threadIdx.y == 0) p.unsafe[blockIdx.y * gridDim.x + blockIdx.x] = is_unsafe;
}
