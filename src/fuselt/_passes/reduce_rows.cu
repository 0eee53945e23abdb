// The epilogue and the first step of a row reduction (see reduction.cuh), for a product that is
// already in global memory. The lanes along x share one group of columns of one row, and y indexes
// those groups over all rows. BRANCHES is 2 for a gated activation, which combines the product's
// two column halves, and 1 otherwise.
//
// Upper-case names and types that no header declares are set at compile time by reduce.py.

#include "strided_epilogue.cuh"

KERNEL(Arguments p) {
  const Extent& extent = p.extent;
  i64 width = p.partials.width, groups = (extent.columns + width - 1) / width;
  i64 number = blockIdx.x * i64(blockDim.y) + threadIdx.y, left = number % groups * width;
  Row row(extent, number / groups / extent.rows, number / groups % extent.rows);
  bool exists = number / groups / extent.rows < extent.batches;
  int length = exists ? min(width, extent.columns - left) : 0;
  wait_for_previous_kernel();
  auto partial = Reduction<int>::empty();
#pragma unroll 4
  for (int offset = threadIdx.x * VECTOR_WIDTH; offset < length;
       offset += blockDim.x * VECTOR_WIDTH) {
    Vector<Source, VECTOR_WIDTH> products[BRANCHES];
#pragma unroll
    for (int branch = 0; branch < BRANCHES; ++branch)
      products[branch] = read<Source, VECTOR_WIDTH>(
          p.product, row, branch * extent.columns + left + offset, (branch + 1) * extent.columns);
    auto elements = strided_result(p, row, left + offset, products);
#pragma unroll
    for (int i = 1; i < VECTOR_WIDTH; ++i)
      if (!ALIGNED && offset + i >= length) elements.at[i] = partial.neutral();
    partial.add(elements, [&](int i) { return offset + i; });
  }
  merge_lanes(partial, blockDim.x);
  if (exists && threadIdx.x == 0) partial.store(p.partials, row, number % groups);
}
