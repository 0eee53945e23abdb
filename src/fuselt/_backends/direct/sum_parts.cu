// Add the partial sums that direct.cu has left, and apply the epilogue. `parts` is the first of
// them. The lanes in x share out one element's parts.

#include "strided_epilogue.cuh"

KERNEL(Arguments p) {
  const Extent& extent = p.extent;
  i64 number = blockIdx.x * i64(blockDim.y) + threadIdx.y;
  i64 column = number % extent.columns, rows = number / extent.columns;
  Row row(extent, rows / extent.rows, rows % extent.rows);
  bool exists = rows / extent.rows < extent.batches;
  wait_for_previous_kernel();
  Vector<Accumulator, 1> sums[BRANCHES] = {};
#pragma unroll
  for (int branch = 0; branch < BRANCHES; ++branch) {
    Accumulator& sum = sums[branch].at[0];
    auto first = &element<Accumulator>(p.parts, row, branch * extent.columns + column);
#pragma unroll 4
    for (i64 part = threadIdx.x; exists && part < p.count; part += blockDim.x)
      sum = sum + first[part * (p.part_stride / i64(sizeof(Accumulator)))];
    for (int distance = blockDim.x / 2; distance; distance /= 2)
      sum = sum + shuffle_xor(sum, distance);
  }
  if (exists && threadIdx.x == 0) apply_strided_epilogue(p, row, column, sums);
}
