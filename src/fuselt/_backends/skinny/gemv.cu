// GEMV and skinny GEMM. One operand, `few`, has at most FEW rows. The other, `tall`, is streamed
// from memory once. Both have K as their columns. If TALL_IS_A, the rows of `tall` correspond to
// the output's rows, and otherwise to its columns.
//
// Each warp takes TILES tiles of 8 rows of `tall`, with four lanes per row. A group of blockDim.y
// warps splits K for the same rows, and a block has blockDim.z such groups. With a gated
// activation, a warp's two tiles come from the two halves (branches) of `tall` that the activation
// combines.
//
// Upper-case names and types that no header declares are set at compile time by gemv.py.

#include "strided_epilogue.cuh"
#include "vector_mma.cuh"

constexpr bool GATED = BRANCHES == 2;
constexpr int VECTOR_WIDTH = 16 / sizeof(Source), K_STEP = 4 * VECTOR_WIDTH;
constexpr int GROUP_ROWS = GATED ? 8 : 8 * TILES;
constexpr int FEW_LOADS = is_half<Source> ? FEW / 8 : FEW;
// Whether the loads of `few` are issued together with the loads of `tall`. With more than two
// loads of `few` in each step along K, that would take too many registers.
constexpr bool LOADS_FEW_EARLY = ALIGNED && FEW_LOADS <= 2;
// The bytes of each row of `tall` that are prefetched to L2. Any more slows the main loop's loads.
constexpr i64 PREFETCH_BYTES = 2048;
// One lane's 16 bytes of a row, which are consecutive along K.
using Terms = Vector<Source, VECTOR_WIDTH>;

// Accumulate K_STEP elements of K: as a tensor-core tile for float16 and bfloat16, and otherwise as
// FEW dot products.
template <int N>
__forceinline__ void accumulate(Accumulator (&sums)[N], const Terms (&few)[FEW_LOADS],
                                const Terms& tall) {
  if constexpr (is_half<Source> && N == 4) {
    multiply_tile(sums, few[0], FEW_LOADS == 2 ? few[FEW_LOADS - 1] : Terms{}, tall);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
#pragma unroll
      for (int k = 0; k < VECTOR_WIDTH; ++k) sums[i] += widen(few[i].at[k]) * widen(tall.at[k]);
  }
}

// The second argument is `__launch_bounds__`'s least number of blocks per SM, or 0 for none.
// Without it, the compiler may use slightly too many registers for four blocks to fit.
KERNEL(Arguments p, ALIGNED && TILES == 1 && FEW_LOADS == 1 ? 4 : 0) {
  __shared__ Accumulator partial[THREADS / 32][TILES][FEW][8];
  const Extent& extent = p.extent;
  i64 tall_rows = TALL_IS_A ? extent.rows : extent.columns;
  int few_rows = TALL_IS_A ? extent.columns : extent.rows;
  // g is the lane's row in the tile, and t says which 16 bytes along K it loads (vector_mma.cuh).
  int g = threadIdx.x / 4, t = threadIdx.x % 4;
  i64 top = (blockIdx.x * i64(blockDim.z) + threadIdx.z) * GROUP_ROWS;
  // The grid is sized for the largest shape that shares this launch plan, so some blocks may be
  // idle.
  if (blockIdx.y >= extent.batches || blockIdx.x * i64(blockDim.z) * GROUP_ROWS >= tall_rows)
    return;
  Row origin(extent, blockIdx.y, 0);

  // Out-of-range rows are clamped to the last row, and their results are discarded.
  auto tall_row = [&](int tile) {
    if (GATED) return origin.moved_to(min(top + g, tall_rows - 1) + tile * tall_rows);
    return origin.moved_to(min(top + 8 * tile + g, tall_rows - 1));
  };
  auto few_row = [&](int i) {
    return origin.moved_to(min(is_half<Source> ? 8 * i + g : i, few_rows - 1));
  };

  // Prefetch to L2 while the previous kernel finishes. L2 is coherent, so this is safe before the
  // PDL wait, whatever that kernel writes.
#if __CUDA_ARCH__ >= 900
  if (ALIGNED && blockDim.y > 2 && threadIdx.y == 0 && t < TILES) {
    unsigned bytes = min(p.k * i64(sizeof(Source)), PREFETCH_BYTES);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row_start(p.tall, tall_row(t))),
                 "r"(bytes));
  }
#endif
  wait_for_previous_kernel();

  Accumulator sums[TILES][is_half<Source> ? 4 : FEW] = {};
  for (int start = threadIdx.y * UNROLL * K_STEP, terms = p.k; start < terms;
       start += blockDim.y * UNROLL * K_STEP) {
    PendingLoad<Source, VECTOR_WIDTH, ALIGNED, Caching::BYPASS_L1> loads[UNROLL][TILES];
    PendingLoad<Source, VECTOR_WIDTH> few_loads[UNROLL][FEW_LOADS];
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      int k = start + step * K_STEP + t * VECTOR_WIDTH;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        if (k < terms) loads[step][tile] = {p.tall, tall_row(tile), k, terms};
    }
    if constexpr (LOADS_FEW_EARLY) {
#pragma unroll
      for (int step = 0; step < UNROLL; ++step) {
        int k = start + step * K_STEP + t * VECTOR_WIDTH;
#pragma unroll
        for (int i = 0; i < FEW_LOADS; ++i)
          if (k < terms) few_loads[step][i] = {p.few, few_row(i), k, terms};
      }
      __syncwarp();  // stops the compiler from moving the loads down to their uses
    }
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      int k = start + step * K_STEP + t * VECTOR_WIDTH;
      Terms few[FEW_LOADS] = {};
#pragma unroll
      for (int i = 0; i < FEW_LOADS; ++i)
        if (k < terms)
          few[i] = LOADS_FEW_EARLY ? few_loads[step][i].values()
                                   : read<Source, VECTOR_WIDTH>(p.few, few_row(i), k, terms);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        Terms tall = {};
        if (k < terms) tall = loads[step][tile].values();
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
        Accumulator sum = sums[tile][i];
        sum += __shfl_xor_sync(~0u, sum, 1);
        mine[i][g] = sum + __shfl_xor_sync(~0u, sum, 2);
      }
    }
  }
  __syncthreads();

  for (int item = threadIdx.y * 32 + threadIdx.x; item < few_rows * GROUP_ROWS;
       item += 32 * blockDim.y) {
    // Consecutive threads write consecutive elements of the output.
    int few_index = TALL_IS_A ? item % few_rows : item / GROUP_ROWS;
    int offset = TALL_IS_A ? item / few_rows : item % GROUP_ROWS;
    if (top + offset >= tall_rows) continue;
    Vector<Accumulator, 1> sum[BRANCHES] = {};
    for (int warp = first_warp; warp < first_warp + blockDim.y; ++warp)
#pragma unroll
      for (int branch = 0; branch < BRANCHES; ++branch)
        sum[branch].at[0] += partial[warp][offset / 8 + branch][few_index][offset % 8];
    if (TALL_IS_A) apply_strided_epilogue(p, origin.moved_to(top + offset), few_index, sum);
    else apply_strided_epilogue(p, origin.moved_to(few_index), top + offset, sum);
  }
}
