// A GEMM through shared memory, for any floating-point type and strides. `a` is M x K and `b` is
// N x K.
//
// Each block computes one TILE_M x TILE_N tile, with a cp.async pipeline of STAGES stages that each
// cover TILE_K elements of K. The warps divide the tile into WARP_M x WARP_N warp tiles. If there
// are more warps than warp tiles, the warps also split each stage's K, SLICES ways. The
// accumulators are then written to shared memory, so that the epilogue is a short loop with
// coalesced accesses. With a gated activation, BRANCHES is 2 and the tile takes half of its columns
// from each half of N.
//
// So few warps run on a small problem that instruction latency sets the time. The kernel therefore
// does all of its set-up before the PDL wait for the previous kernel. It does not prefetch the
// bias, which is slower because every block then requests the same L2 line.
//
// Upper-case names and types that no header declares are set at compile time by tiled.py.

#include "strided_epilogue.cuh"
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

// Force a warp-uniform value to stay in a register. The compiler would otherwise recompute it at
// every stage, and with so few warps the latency of each instruction counts.
__forceinline__ unsigned pinned(unsigned value) { return __shfl_sync(~0u, value, 0); }

// Run the main loop, and leave the block's accumulators in shared memory. `rows` and `columns` give
// the size of the part of the tile that is inside the output.
__forceinline__ void multiply(const Arguments& p, const Tile& tile, int rows, int columns) {
  int warp = threadIdx.x / 32, slice = warp / (WARPS_M * WARPS_N);
  int top = warp / WARPS_N % WARPS_M * WARP_M, left = warp % WARPS_N * WARP_N;
  Copier<PanelA, 1, TILE_M, A_WIDTH> a(p.a, tile.top, rows, p.k);
  Copier<PanelB, BRANCHES, RESULT_COLUMNS, B_WIDTH> b(p.b, tile.top.moved_to(tile.left), columns,
                                                      p.k);
  WarpTile sums = {};
  auto stages = (Stage*)__cvta_shared_to_generic(pinned(__cvta_generic_to_shared(shared)));

  // Each iteration starts filling one stage, and then multiplies the oldest stage, which is the
  // next one in the ring buffer.
#pragma unroll 1
  for (int k = -AHEAD, filled = 0; k < int(p.k); k += TILE_K) {
    bool is_filling = k + AHEAD < int(p.k);
    int oldest = filled == STAGES - 1 ? 0 : filled + 1;
    if (k >= 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
    } else if (filled == 0) {
      // If this wait came before the loop, the compiler would move it above the set-up code.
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

// Return the vector at row i and column j of the tile, adding its split-K partial sums in a fixed
// order.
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

// The epilogue reads the accumulators back in the output's own order, so that its stores are
// coalesced. WRITES_DOWN means that the output is column-major.
__forceinline__ void finish(const Arguments& p, const Tile& tile, int rows, int columns) {
  // A line is a row of the tile, or a column if WRITES_DOWN. Consecutive threads take consecutive
  // vectors of a line, and each thread keeps the same offset, `place`, in all of its lines.
  constexpr int LENGTH = WRITES_DOWN ? TILE_M : RESULT_COLUMNS / VECTOR_WIDTH;
  constexpr int GAP = THREADS / LENGTH, TURNS = (WRITES_DOWN ? RESULT_COLUMNS : TILE_M) / GAP;
  constexpr int UNROLL = TURNS > 4 ? 4 : TURNS ? TURNS : 1;
  int place = threadIdx.x % LENGTH * VECTOR_WIDTH, lines = WRITES_DOWN ? columns : rows;
  if (place >= (WRITES_DOWN ? rows : columns)) return;
  auto row = [&](int line) { return WRITES_DOWN ? place : line; };
  auto column = [&](int line) { return WRITES_DOWN ? line : place; };
#pragma unroll 1
  for (int first = threadIdx.x / LENGTH; first < lines; first += UNROLL * GAP) {
    // The compiler cannot move a load above a store that might alias it, so all the stores come
    // last. An out-of-range line recomputes line `first`, and is not stored.
    Vector<Result, VECTOR_WIDTH> results[UNROLL];
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
      int line = first + turn * GAP < lines ? first + turn * GAP : first;
      Vector<Accumulator, VECTOR_WIDTH> sums[BRANCHES];
#pragma unroll
      for (int branch = 0; branch < BRANCHES; ++branch)
        sums[branch] = total(row(line), branch * RESULT_COLUMNS + column(line));
      results[turn] = strided_result(p, tile.row(row(line)), tile.left + column(line), sums);
    }
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn)
      if (int line = first + turn * GAP; line < lines)
        write(p.epilogue.out, tile.row(row(line)), tile.left + column(line), p.extent.columns,
              results[turn]);
  }
}

KERNEL(Arguments p, BLOCKS_PER_SM) {
  Tile tile;
  // Tiles that read the same rows of the larger operand are scheduled together, so that those rows
  // are read from DRAM only once.
  if (!tile.find(p.extent, blockIdx.x, p.extent.rows < p.extent.columns)) return;
  int rows = pinned(min(p.extent.rows - tile.top.index, i64(TILE_M)));
  int columns = pinned(min(p.extent.columns - tile.left, i64(RESULT_COLUMNS)));
  multiply(p, tile, rows, columns);
  finish(p, tile, rows, columns);
}
