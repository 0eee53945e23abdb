// A few rows by a quantised weight, whose codes stream from memory once.
//
// The codes become half-precision terms exactly, or stay int8 if those of `x` are. Scales are
// applied to float32 sums: at the end or, if they vary along K, after each step. The block stages
// the scales for as long a phase of K as fits, and `x` too unless that can stream in as it is.

#include "quantized_warp.cuh"
#include "staged_scales.cuh"
#include "strided_epilogue.cuh"

__shared__ float column_scales[TILE_N];

// The totals of 16 columns by 8 rows are a fragment, and the slices share out the fragments.
constexpr int COLUMN_TILES = COLUMNS / 16, FRAGMENTS = COLUMN_TILES * ROW_GROUPS;

struct alignas(16) LaneTotals {
  Total at[4];
};

// Return the lane's place for one warp's part of one of the block's own fragments.
__forceinline__ LaneTotals& inbox(int slot, int branch, int source) {
  auto fragments = reinterpret_cast<LaneTotals(*)[BRANCHES][32]>(shared_memory);
  return fragments[slot * gridDim.x * WARPS_K + source][branch][lane()];
}

__forceinline__ void send_totals(const Tile& tile, const Warp& warp) {
  unsigned reciprocal = 0xffff / gridDim.x + 1;
#pragma unroll
  for (int i = 0; i < TILES; ++i)
#pragma unroll
    for (int j = 0; j < ROW_GROUPS; ++j) {
      int index = warp.first_tile() + i, fragment = j * COLUMN_TILES + index % COLUMN_TILES;
      int slot = fragment * reciprocal >> 16, source = blockIdx.x * WARPS_K + warp.place_in_round();
      const Total* own = &warp.totals[i][4 * j];
      if (8 * j + lane() % 4 * 2 < tile.rows)
        of_slice(inbox(slot, index / COLUMN_TILES, source), fragment - slot * gridDim.x) = {
            own[0], own[1], own[2], own[3]};
    }
}

// Add up the parts of a fragment in a fixed order, and take them through the epilogue.
__forceinline__ void finish(const Arguments& p, const Tile& tile, int slot, int fragment) {
  int top = fragment / COLUMN_TILES * 8 + lane() % 4 * 2,
      left = fragment % COLUMN_TILES * 16 + lane() / 4;
  if (top >= tile.rows) return;
  Total totals[BRANCHES][4] = {};
#pragma unroll 4
  for (int source = 0; source < gridDim.x * WARPS_K; ++source)
#pragma unroll
    for (int branch = 0; branch < BRANCHES; ++branch) {
      LaneTotals part = inbox(slot, branch, source);
#pragma unroll
      for (int e = 0; e < 4; ++e) totals[branch][e] += part.at[e];
    }
  auto for_each_element = [&](auto visit) {
#pragma unroll
    for (int e = 0; e < 4; ++e)
      if (int row = top + e % 2, column = left + e / 2 * 8;
          e % 2 < ROWS && row < tile.rows && tile.left + column < p.extent.columns)
        visit(e, row, column);
  };
  Result results[4];  // no load may pass a store, so the stores come last
  for_each_element([&](int e, int row, int column) {
    Vector<float, 1> products[BRANCHES];
#pragma unroll
    for (int branch = 0; branch < BRANCHES; ++branch) {
      float& product = products[branch].at[0] = totals[branch][e];
      if (HAS_ROW_SCALES) product = __fmul_rn(product, row_divisors[row].scale);
      if (!HAS_STEP_SCALES) product = __fmul_rn(product, column_scales[branch * COLUMNS + column]);
    }
    results[e] = strided_result(p, tile.row(row), tile.left + column, products).at[0];
  });
  for_each_element([&](int e, int row, int column) {
    element<Result>(p.epilogue.out, tile.row(row), tile.left + column) = results[e];
  });
}

KERNEL(Arguments p, 512 / THREADS) {
  Tile tile(p);
  if (tile.rows <= 0) return;  // the grid is for the most rows that the plan serves
  int phase_terms = p.phase_terms;
  Shared shared(phase_terms);
  Warp warp(p, tile, shared);
  wait_for_previous_kernel();

  Scale column_scale = {};
  InputScale row_scale = {};
  if (!HAS_STEP_SCALES)
    column_scale = entry<Scale>(p.scale, tile.weight_row(threadIdx.x % TILE_N), 0);
  if (HAS_ROW_SCALES && !QUANTIZES && threadIdx.x < tile.rows)
    row_scale = element<InputScale>(p.x_scale, tile.row(threadIdx.x), 0);
  if (HAS_ROW_SCALES && QUANTIZES) find_row_scales(p, tile);
  warp.fill_ring();

#pragma unroll 1
  for (int first = tile.first_term; first < tile.end; first += phase_terms) {
    int rounds = (min(phase_terms, tile.end - first) + ROUND - 1) / ROUND;
    int steps = HAS_STEP_SCALES * rounds * (ROUND / STEP);
    if (first > tile.first_term) __syncthreads();
    ScaleLoad scales;
    scales.start(p, tile, first, 0, steps);
    if (!STREAMS_INPUT) stage_input(p, tile, shared, first, first + rounds * ROUND);
#pragma unroll 1
    for (int step = 0; step < steps; step += ScaleLoad::SPAN) {
      scales.finish(shared, step, steps);
      scales.start(p, tile, first, step + ScaleLoad::SPAN, steps);
    }
    if (!STREAMS_INPUT) __syncthreads();
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) warp.multiply_round(round);
  }

  if (threadIdx.x < TILE_N) column_scales[threadIdx.x] = convert<float>(column_scale);
  if (!QUANTIZES && threadIdx.x < ROWS) row_divisors[threadIdx.x].scale = convert<float>(row_scale);
  sync_slices();  // the totals take the ring's place
  send_totals(tile, warp);
  sync_slices();
#pragma unroll 1
  for (int slot = warp.index; slot * gridDim.x + blockIdx.x < FRAGMENTS; slot += WARPS)
    finish(p, tile, slot, slot * gridDim.x + blockIdx.x);
}
