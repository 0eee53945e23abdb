// The second step of a row reduction: merge each row's partial results, of which there is one per
// group of columns (see reduction.cuh). The threads along x divide one row's partial results among
// themselves, and y indexes the rows of all matrices in the batch.
//
// Upper-case names and types that no header declares are set at compile time by reduce.py.

KERNEL(Arguments p) {
  const Extent& extent = p.extent;
  i64 number = blockIdx.x * i64(blockDim.y) + threadIdx.y;
  Row row(extent, number / extent.rows, number % extent.rows);
  bool exists = number / extent.rows < extent.batches;
  i64 groups = exists ? (extent.columns + p.partials.width - 1) / p.partials.width : 0;
  wait_for_previous_kernel();
  auto total = Reduction<i64>::empty();
#pragma unroll 4
  for (i64 group = threadIdx.x; group < groups; group += blockDim.x)
    total.merge(Reduction<i64>::load(p.partials, row, group));
  merge_lanes(total, min(blockDim.x, 32));
  if (blockDim.x > 32) {
    __shared__ Reduction<i64> of_warps[THREADS / 32];
    auto* own = of_warps + threadIdx.y * blockDim.x / 32;
    if (threadIdx.x % 32 == 0) own[threadIdx.x / 32] = total;
    __syncthreads();
    for (int warp = 1; warp < blockDim.x / 32; ++warp) total.merge(own[warp]);
  }
  if (exists && threadIdx.x == 0) element<Result>(p.out, row, 0) = convert<Result>(total.result());
}
