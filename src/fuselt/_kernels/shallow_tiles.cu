// A half-precision product of at most 32 * SPANS terms, on tensor cores, for operands of any
// alignment. A block keeps 32 * GROUPS rows of b in shared memory, and its warps stream a past
// them. ALIGNED speaks of the epilogue's matrices only.

#include "epilogue.cuh"
#include "mma.cuh"

using Terms = Pack<Source, 8>;
using Unaligned = Request<Source, 8, false>;

struct Arguments {
  Epilogue epilogue;
  Matrix a, b;  // both with the summed axis as their columns
  i64 depth;
};

KERNEL(Arguments p) {
  await_predecessor();
  __shared__ uint4 weights[GROUPS][4][SPANS][32];
  const Extent& extent = p.epilogue.extent;
  int lane = threadIdx.x, g = lane / 4, t = lane % 4;
  i64 first_column = blockIdx.x * i64(32 * GROUPS);
  int groups = min(i64(GROUPS), (extent.columns - first_column + 31) / 32);
  Row origin(extent, 0, 0);

  // A group's four tiles interleave their columns, so that a lane ends up with 8 in a row.
  for (int item = threadIdx.y; item < groups * 4 * SPANS; item += blockDim.y) {
    int group = item / (4 * SPANS), tile = item / SPANS % 4, span = item % SPANS;
    i64 column =
        min(first_column + 32 * group + 8 * (g / 2) + 2 * tile + g % 2, extent.columns - 1);
    weights[group][tile][span][lane] =
        bit_cast<uint4>(Unaligned(p.b, origin.moved_to(column), 32 * span + 8 * t, p.depth).open());
  }
  __syncthreads();

  Unaligned requests[2][SPANS];
  auto request_rows = [&](i64 top) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int span = 0; span < SPANS; ++span)
        requests[half][span] = {p.a, origin.moved_to(min(top + 8 * half + g, extent.rows - 1)),
                                32 * span + 8 * t, p.depth};
  };

  i64 top = (blockIdx.y * i64(blockDim.y) + threadIdx.y) * 16,
      step = gridDim.y * i64(blockDim.y) * 16;
  if (top < extent.rows) request_rows(top);
  for (; top < extent.rows; top += step) {
    Terms terms[2][SPANS];
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int span = 0; span < SPANS; ++span) terms[half][span] = requests[half][span].open();
    if (top + step < extent.rows) request_rows(top + step);

    for (int group = 0; group < groups; ++group) {
      float sums[4][4] = {};
#pragma unroll
      for (int span = 0; span < SPANS; ++span)
#pragma unroll
        for (int tile = 0; tile < 4; ++tile)
          multiply_tile(sums[tile], terms[0][span], terms[1][span],
                        bit_cast<Terms>(weights[group][tile][span][lane]));
      i64 column = first_column + 32 * group + 8 * t;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pack<float, 8> product;
#pragma unroll
        for (int i = 0; i < 8; ++i) product.at[i] = sums[i / 2][2 * half + i % 2];
        Row row = origin.moved_to(top + 8 * half + g);
        if (row.index < extent.rows && column < extent.columns)
          p.epilogue.finish(row, column, product, product);
      }
      __syncwarp();
    }
  }
}
