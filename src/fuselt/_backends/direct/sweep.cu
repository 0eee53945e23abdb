// A GEMM whose rows are reduced as they are made, for any floating-point type and strides. `a` is
// M x K and `b` is N x K. Each block takes TILE_M rows, and sweeps across one span of the columns.
// The values go from the accumulators through the epilogue to a reducer (see reducer.cuh), and
// never leave the registers.
//
// The warps are stacked along M, so that no two share a row. One cp.async pipeline of STAGES stages
// runs through all of the span's tiles. If K has no more than A_STAGES stages, `a` is loaded only
// once, and stays in shared memory. HAS_SHORT_K promises that it has only one. With a gated
// activation, BRANCHES is 2 and a tile takes half of its columns from each half of N.
//
// Upper-case names and types that no header declares are set at compile time by sweep.py.

#include "shared_memory.cuh"
#include "tile_order.cuh"
#include "warp_tile.cuh"

constexpr int RESULT_N = TILE_N / BRANCHES;

struct Places {
  static constexpr int ROWS = WarpTile::ROWS, COLUMNS = WarpTile::COLUMNS / BRANCHES;
  static constexpr int LANES = RESULT_N / COLUMNS, SIZE = ROWS * COLUMNS;
  static __forceinline__ int row(int i) { return WarpTile::row(i); }
  static __forceinline__ int column(int j) { return WarpTile::column(j); }
};

// Each lane's values of the epilogue's inputs that are constant along a row.
using RowInputs = Work[OPERANDS][Places::ROWS];

__forceinline__ Row nearest_row(const Span& span, int i) {
  return span.row(min(Places::row(i), span.rows - 1));
}

// A `memory` for a dry run of `evaluate_epilogue`, whose only effect is to load those inputs.
struct RowLoader {
  const Span& span;
  RowInputs& inputs;

  template <OperandName NAME, class T>
  __forceinline__ Vector<T, 1> load(const Matrix& matrix, int) const {
    if constexpr (is_per_row<NAME>) {
#pragma unroll
      for (int i = 0; i < Places::ROWS; ++i)
        inputs[int(NAME)][i] =
            convert<Work>(convert<Taken<NAME>>(element<T>(matrix, nearest_row(span, i), 0)));
    }
    return {};
  }

  template <OperandName, class Values>
  __forceinline__ void store(const Matrix&, int, const Values&) const {}
};

// The `memory` of `evaluate_epilogue`, for all of a lane's values in a tile. A value outside the
// matrix reads the nearest element inside. ROW_VECTORS has a bit for each operand whose rows are
// all the same, so that the compiler loads each of its elements once.
struct LaneMemory {
  const Extent& extent;
  const Span& span;
  const RowInputs& row_inputs;
  int offset;
  LaneValues<Places>& results;

  template <OperandName NAME, class T>
  __forceinline__ auto load(const Matrix& matrix, int branch) const {
    Vector<Choose<is_per_row<NAME>, Work, T>, Places::SIZE> values;
    if constexpr (is_per_row<NAME>) {
#pragma unroll
      for (int i = 0; i < Places::SIZE; ++i)
        values.at[i] = row_inputs[int(NAME)][i / Places::COLUMNS];
    } else {
      auto gather = [&](i64 stride, auto column_of) {
#pragma unroll
        for (int i = 0; i < Places::ROWS; ++i) {
          Row row = ROW_VECTORS >> int(NAME) & 1 ? span.top.moved_to(0) : nearest_row(span, i);
          i64 left = branch * extent.columns + span.left + offset;
          const char* start = row_start(matrix, row) + (left + column_of(0)) * stride;
#pragma unroll
          for (int j = 0; j < Places::COLUMNS; ++j)
            values.at[i * Places::COLUMNS + j] =
                *reinterpret_cast<const T*>(start + (column_of(j) - column_of(0)) * stride);
        }
      };
      int last = span.columns - 1 - offset;
      if (last >= RESULT_N - 1 && matrix.column_stride == sizeof(T))
        gather(sizeof(T), Places::column);
      else gather(matrix.column_stride, [&](int j) { return min(Places::column(j), last); });
    }
    return values;
  }

  template <OperandName>
  __forceinline__ void store(const Matrix&, int, const Vector<Result, Places::SIZE>& values) const {
    memcpy(results, &values, sizeof(values));
  }
};

// The ring of stages in shared memory: those of `b`, and then those of `a`.
class Pipeline {
  const Arguments& p;
  Span block;  // all of the block's rows
  TileOrder<SCRAMBLES> loading;
  int steps, loading_step = 0, filled = 0, oldest = 0;

  static __forceinline__ PanelB& b_at(int stage) {
    return reinterpret_cast<PanelB*>(shared_memory)[stage];
  }

  __forceinline__ PanelA& a_at(int stage, int step) const {
    return reinterpret_cast<PanelA*>(&b_at(STAGES))[steps <= A_STAGES ? step : stage];
  }

  __forceinline__ void load_stage() {
    if (loading.has_tile()) {
      int k = loading_step * TILE_K, offset = loading.tile() * RESULT_N;
      if (loading.is_first() || steps > A_STAGES) {
        Copier<PanelA, 1, TILE_M, A_WIDTH> a(p.a, block.top, block.rows, p.k, k);
        a.start(a_at(filled, loading_step), 0), a.finish(a_at(filled, loading_step));
      }
      Copier<PanelB, BRANCHES, RESULT_N, B_WIDTH> b(p.b, block.top.moved_to(block.left + offset),
                                                    min(block.columns - offset, RESULT_N), p.k, k);
      b.start(b_at(filled), p.extent.columns), b.finish(b_at(filled));
      if (++loading_step == steps) loading_step = 0, loading.advance();
    }
    commit_copies();
    filled = filled == STAGES - 1 ? 0 : filled + 1;
  }

 public:
  __forceinline__ Pipeline(const Arguments& p, const Span& block, int tiles)
      : p(p),
        block(block),
        loading(tiles),
        steps(HAS_SHORT_K ? 1 : (int(p.k) + TILE_K - 1) / TILE_K) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) load_stage();
  }

  // Return the next tile's sums in the warp's rows, which start at the block's row `top`.
  __forceinline__ WarpTile multiply(int top, bool has_rows) {
    WarpTile sums = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, oldest = oldest == STAGES - 1 ? 0 : oldest + 1) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      load_stage();
      int k_left = has_rows || HAS_SHORT_K ? int(p.k) - step * TILE_K : 0;
#pragma unroll
      for (int term = 0; term < TILE_K; term += WarpTile::TERMS) {
        if (term % (TILE_K / 4) == 0 && (term > 0 || !HAS_SHORT_K) && term >= k_left) break;
        sums.add(a_at(oldest, step), b_at(oldest), top, 0, term);
      }
    }
    return sums;
  }
};

KERNEL(Arguments p, BLOCKS_PER_SM) {
  // Consecutive blocks take the same rows, so that they share `a` in L2.
  const Extent& extent = p.extent;
  u32 down = (extent.rows + TILE_M - 1) / TILE_M, band = blockIdx.x / u32(p.groups);
  Span span = {Row(extent, band / down, i64(band % down) * TILE_M), blockIdx.x % u32(p.groups)};
  if (band / down >= extent.batches) return;
  span.left = span.group * p.partials.width;
  span.rows = min(extent.rows - span.top.index, i64(TILE_M));
  span.columns = min(extent.columns - span.left, p.partials.width);
  int tiles = (span.columns + RESULT_N - 1) / RESULT_N, top = warp_index() * WARP_M;
  wait_for_previous_kernel(p.triggers_early);
  Pipeline pipeline(p, span, tiles);

  span.top.index += top, span.rows -= top;
  Reducer<Places> reducer;
  reducer.start(p, span);
  RowInputs row_inputs;
  Vector<Work, 1> nothing[BRANCHES] = {};
  evaluate_epilogue(p.epilogue, RowLoader{span, row_inputs}, nothing);
#pragma unroll 1
  for (TileOrder<SCRAMBLES> order(tiles); order.has_tile(); order.advance()) {
    WarpTile sums = pipeline.multiply(top, span.rows > 0);
    if (span.rows <= 0) continue;
    Vector<Accumulator, Places::SIZE> products[BRANCHES];
#pragma unroll
    for (int branch = 0; branch < BRANCHES; ++branch)
#pragma unroll
      for (int i = 0; i < Places::SIZE; ++i)
        products[branch].at[i] =
            sums.at(i / Places::COLUMNS, branch * Places::COLUMNS + i % Places::COLUMNS);
    int offset = order.tile() * RESULT_N;
    LaneValues<Places> values;
    evaluate_epilogue(p.epilogue, LaneMemory{extent, span, row_inputs, offset, values}, products);
    reducer.add(p, span, offset, values);
  }
  reducer.store(p, span);
}
