// Products of any type and strides, through shared memory. `a` and `b` both have K as their
// columns.
//
// A block makes one TILE_M x TILE_N tile, with a ring of STAGES panels of TILE_K terms in flight.
// Its warps divide the tile, and those left over share out each stage's terms. The sums go back
// through shared memory, so the epilogue is a short loop whose accesses are coalesced. Under a
// gated activation, each half of the tile's columns is a branch.

#include "warp_tile.cuh"

constexpr int WARPS_M = TILE_M / WARP_M, WARPS_N = TILE_N / WARP_N;
constexpr int SLICES = THREADS / 32 / WARPS_M / WARPS_N;
constexpr int AHEAD = (STAGES - 1) * TILE_K;
constexpr int RESULT_COLUMNS = TILE_N / BRANCHES;
using Tile = Item<TILE_M, RESULT_COLUMNS>;

struct Stage {
  PanelA a;
  PanelB b;
};

union Shared {
  Stage stages[STAGES];
  Accumulator sums[SLICES][TILE_M][SUMS_PITCH];
};
static_assert(sizeof(Shared) == SHARED_BYTES && TILE_K % (SLICES * WarpTile::TERMS) == 0);
extern __shared__ Shared shared[];

// Keep a value that is the same for the whole warp in a register. The compiler would compute it
// again at every stage, and with so few warps each instruction's latency counts.
__forceinline__ unsigned pinned(unsigned value) { return __shfl_sync(~0u, value, 0); }

// Leave the block's sums in shared memory. The tile has that many rows and columns in the result.
__forceinline__ void multiply(const Arguments& p, const Tile& tile, int rows, int columns) {
  int warp = threadIdx.x / 32, slice = warp / (WARPS_M * WARPS_N);
  int top = warp / WARPS_N % WARPS_M * WARP_M, left = warp % WARPS_N * WARP_N;
  Copier<PanelA, 1, TILE_M, A_WIDTH> a(p.a, tile.top, rows, p.k);
  Copier<PanelB, BRANCHES, RESULT_COLUMNS, B_WIDTH> b(p.b, tile.top.moved_to(tile.left), columns,
                                                      p.k);
  WarpTile sums = {};
  auto stages = (Stage*)__cvta_shared_to_generic(pinned(__cvta_generic_to_shared(shared)));

  // Each turn starts to fill one stage, and then multiplies the oldest, which is the next one.
#pragma unroll 1
  for (int k = -AHEAD, filled = 0; k < int(p.k); k += TILE_K) {
    bool is_filling = k + AHEAD < int(p.k);
    int oldest = filled == STAGES - 1 ? 0 : filled + 1;
    if (k >= 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
    } else if (filled == 0) {
      // Ahead of the loop, the compiler would put this before the set-up.
      wait_for_previous_kernel(p.triggers_early);
    }
    if (is_filling) a.start(stages[filled].a, 0), b.start(stages[filled].b, p.extent.columns);
    commit_copies();
    if (k >= 0) {
#pragma unroll
      for (int term = 0; term < TILE_K; term += SLICES * WarpTile::TERMS)
        sums.add(stages[oldest].a, stages[oldest].b, top, left, term + slice * WarpTile::TERMS);
    }
    if (is_filling) a.finish(stages[filled].a), b.finish(stages[filled].b);
    filled = oldest;
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < WarpTile::ROWS; ++i)
#pragma unroll
    for (int j = 0; j < WarpTile::COLUMNS; ++j)
      shared->sums[slice][top + sums.row(i)][left + sums.column(j)] = sums.at(i, j);
  __syncthreads();
}

// Add up the slices of one vector, in a fixed order.
__forceinline__ Vector<Accumulator, VECTOR_WIDTH> total(int i, int j) {
  struct alignas(VECTOR_WIDTH * sizeof(Accumulator) < 16 ? sizeof(Accumulator) : 16) Aligned {
    Vector<Accumulator, VECTOR_WIDTH> values;
  };
  Vector<Accumulator, VECTOR_WIDTH> sums;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    Aligned part = reinterpret_cast<Aligned&>(shared->sums[slice][i][j]);
#pragma unroll
    for (int e = 0; e < VECTOR_WIDTH; ++e)
      sums.at[e] = slice ? sums.at[e] + part.values.at[e] : part.values.at[e];
  }
  return sums;
}

// The kernel's file defines this, to take the sums from shared memory.
__forceinline__ void finish(const Arguments& p, const Tile& tile, int rows, int columns);

KERNEL(Arguments p, BLOCKS_PER_SM) {
  Tile tile;
  // The tiles that share the taller matrix's rows run together, so that it is read once.
  if (!tile.find(p.extent, blockIdx.x, p.extent.rows < p.extent.columns)) return;
  int rows = pinned(min(p.extent.rows - tile.top.index, i64(TILE_M)));
  int columns = pinned(min(p.extent.columns - tile.left, i64(RESULT_COLUMNS)));
  multiply(p, tile, rows, columns);
  finish(p, tile, rows, columns);
}
