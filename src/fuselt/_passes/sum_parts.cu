// The second kernel of split-K: add up the partial sums in a fixed order, and apply the epilogue.
// `p.parts` is the first of `p.count` matrices of partial sums, which are `p.part_stride` bytes
// apart. The lanes along x divide the partial sums of one vector of the output among themselves.
// BRANCHES is 2 for a gated activation, which combines the product's two column halves, and 1
// otherwise.
//
// Upper-case names and types that no header declares are set at compile time by split_k.py.

#include "strided_epilogue.cuh"

KERNEL(Arguments p) {
  const Extent& extent = p.extent;
  u32 number = blockIdx.x * blockDim.y + threadIdx.y;
  u32 across = (extent.columns + VECTOR_WIDTH - 1) / VECTOR_WIDTH, rows = number / across;
  i64 column = number % across * VECTOR_WIDTH;
  Row row(extent, rows / u32(extent.rows), rows % u32(extent.rows));
  bool exists = rows / u32(extent.rows) < extent.batches;
  wait_for_previous_kernel();
  Vector<Accumulator, VECTOR_WIDTH> sums[BRANCHES] = {};
#pragma unroll
  for (int branch = 0; branch < BRANCHES; ++branch) {
    i64 first = branch * extent.columns;
#pragma unroll 4
    for (int part = threadIdx.x; exists && part < p.count; part += blockDim.x) {
      Matrix matrix = p.parts;
      i64 offset = part * p.part_stride;
      matrix.data += offset, matrix.begin += offset, matrix.end += offset;
      auto values =
          read<Accumulator, VECTOR_WIDTH>(matrix, row, first + column, first + extent.columns);
#pragma unroll
      for (int i = 0; i < VECTOR_WIDTH; ++i) sums[branch].at[i] = sums[branch].at[i] + values.at[i];
    }
    for (int distance = blockDim.x / 2; distance; distance /= 2)
#pragma unroll
      for (Accumulator& sum : sums[branch].at) sum = sum + shuffle_xor(sum, distance);
  }
  if (exists && threadIdx.x == 0) apply_strided_epilogue(p, row, column, sums);
}
