// A product in which one operand has at most FEW rows: the tall one streams from memory once.
//
// A warp takes TILES tiles of 8 tall rows, four lanes to a row. The blockDim.y warps of a group
// share out the summed axis, and a block has blockDim.z groups. TALL_IS_A says that the tall
// operand gives the result's rows. Under a gated activation, tile 1 is tile 0's partner.

#include "epilogue.cuh"
#include "mma.cuh"

constexpr int LANES = 16 / sizeof(Source), SPAN = 4 * LANES;
constexpr int GROUP_ROWS = GATED ? 8 : 8 * TILES;
constexpr int FEW_LOADS = is_half<Source> ? FEW / 8 : FEW;
constexpr bool FEW_WITH_TALL = ALIGNED && FEW_LOADS <= 2;  // else too many registers are in flight
constexpr i64 PREFETCH_BYTES = 2048;  // of each tall row; more crowds out the loads themselves
using Terms = Pack<Source, LANES>;

struct Arguments {
  Epilogue epilogue;
  Matrix tall, few;
  i64 depth;
};

// Add one span of the summed axis: for half types a tensor-core tile, else FEW dot products.
template <int N>
__forceinline__ void accumulate(Product (&sums)[N], const Terms (&few)[FEW_LOADS],
                                const Terms& tall) {
  if constexpr (is_half<Source> && N == 4) {
    multiply_tile(sums, few[0], FEW_LOADS == 2 ? few[FEW_LOADS - 1] : Terms{}, tall);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
#pragma unroll
      for (int k = 0; k < LANES; ++k) sums[i] += widen(few[i].at[k]) * widen(tall.at[k]);
  }
}

KERNEL(Arguments p) {
  __shared__ Product partial[THREADS / 32][TILES][FEW][8];
  const Extent& extent = p.epilogue.extent;
  i64 tall_rows = TALL_IS_A ? extent.rows : extent.columns;
  int few_rows = TALL_IS_A ? extent.columns : extent.rows;
  int g = threadIdx.x / 4, t = threadIdx.x % 4;
  i64 top = (blockIdx.x * i64(blockDim.z) + threadIdx.z) * GROUP_ROWS;
  Row origin(extent, 0, 0);

  // Rows past the end repeat the last one, and their sums are dropped.
  auto tall_row = [&](int tile) {
    if (GATED) return origin.moved_to(min(top + g, tall_rows - 1) + tile * tall_rows);
    return origin.moved_to(min(top + 8 * tile + g, tall_rows - 1));
  };
  auto few_row = [&](int i) {
    return origin.moved_to(min(is_half<Source> ? 8 * i + g : i, few_rows - 1));
  };

  // Filling L2 is harmless whatever the predecessor writes, and keeps memory busy while it drains.
#if __CUDA_ARCH__ >= 900
  if (ALIGNED && blockDim.y > 2 && threadIdx.y == 0 && t < TILES) {
    unsigned bytes = min(p.depth * i64(sizeof(Source)), PREFETCH_BYTES);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.tall.start_of(tall_row(t))),
                 "r"(bytes));
  }
#endif
  await_predecessor();

  Product sums[TILES][is_half<Source> ? 4 : FEW] = {};
  for (i64 start = threadIdx.y * DEPTH * SPAN; start < p.depth;
       start += blockDim.y * DEPTH * SPAN) {
    Request<Source, LANES, ALIGNED, Caching::PAST_L1> requests[DEPTH][TILES];
    Request<Source, LANES> few_requests[DEPTH][FEW_LOADS];
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
      i64 k = start + step * SPAN + t * LANES;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        if (k < p.depth) requests[step][tile] = {p.tall, tall_row(tile), k, p.depth};
    }
    if constexpr (FEW_WITH_TALL) {
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        i64 k = start + step * SPAN + t * LANES;
#pragma unroll
        for (int i = 0; i < FEW_LOADS; ++i)
          if (k < p.depth) few_requests[step][i] = {p.few, few_row(i), k, p.depth};
      }
      __syncwarp();  // keeps the compiler from sinking the loads to their uses
    }
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
      i64 k = start + step * SPAN + t * LANES;
      Terms few[FEW_LOADS] = {};
#pragma unroll
      for (int i = 0; i < FEW_LOADS; ++i)
        if (k < p.depth)
          few[i] = FEW_WITH_TALL ? few_requests[step][i].open()
                                 : read<Source, LANES>(p.few, few_row(i), k, p.depth);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        Terms tall = {};
        if (k < p.depth) tall = requests[step][tile].open();
        accumulate(sums[tile], few, tall);
      }
    }
  }

  int first_warp = threadIdx.z * blockDim.y;
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    auto& mine = partial[first_warp + threadIdx.y][tile];
    if constexpr (is_half<Source>) {
#pragma unroll
      for (int i = 0; i < FEW / 4; ++i) mine[g + 8 * (i / 2)][2 * t + i % 2] = sums[tile][i];
    } else {
#pragma unroll
      for (int i = 0; i < FEW; ++i) {
        Product sum = sums[tile][i];
        sum += __shfl_xor_sync(~0u, sum, 1);
        mine[i][g] = sum + __shfl_xor_sync(~0u, sum, 2);
      }
    }
  }
  __syncthreads();

  for (int item = threadIdx.y * 32 + threadIdx.x; item < few_rows * GROUP_ROWS;
       item += 32 * blockDim.y) {
    // Neighbouring threads write neighbouring elements of the result.
    int few_index = TALL_IS_A ? item % few_rows : item / GROUP_ROWS;
    int offset = TALL_IS_A ? item / few_rows : item % GROUP_ROWS;
    if (top + offset >= tall_rows) continue;
    Pack<Product, 1> sum = {}, partner = {};
    for (int warp = first_warp; warp < first_warp + blockDim.y; ++warp) {
      sum.at[0] += partial[warp][offset / 8][few_index][offset % 8];
      if constexpr (GATED) partner.at[0] += partial[warp][TILES - 1][few_index][offset];
    }
    if (TALL_IS_A) p.epilogue.finish(origin.moved_to(top + offset), few_index, sum, partner);
    else p.epilogue.finish(origin.moved_to(few_index), top + offset, sum, partner);
  }
}
