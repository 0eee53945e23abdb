// The persistent GEMM of persistent.cuh, which describes the design, followed by the epilogue and
// a reducer (see reducer.cuh). The epilogue's outputs never leave the registers. The kernel stores
// partial results for each row of each span (a run of tiles along N; see scheduler.cuh).
//
// With a small K, this epilogue sets the speed and the tile size hardly matters. On an H100, a
// float16 argmin with K = 64 is bound by four instructions per element, two of which run at half
// rate.
//
// Upper-case names and types that no header declares are set at compile time by launch.py.

#include "epilogue_inputs.cuh"
#include "mma.cuh"

// A `memory` for `evaluate_epilogue` that keeps the outputs in `elements` instead of storing them.
struct PatchInRegisters : PatchInputs {
  Fragment<Result>& elements;

  template <OperandName>
  __forceinline__ void store(const Matrix&, int, const Fragment<Result>& values) const {
    elements = values;
  }
};

// In wgmma's accumulator layout, a lane holds two of every eight columns, in two rows of each
// 64-row slab.
struct Places {
  static constexpr int ROWS = 2 * SLABS, COLUMNS = RESULT_N / 4, LANES = 4;
  static __forceinline__ int row(int i) { return i / 2 * SLAB + accumulator_row(i % 2); }
  static __forceinline__ int column(int j) { return accumulator_column(j); }
};

class TileEpilogue {
  Reducer<Places> reducer;
  Span span;

 public:
  __forceinline__ explicit TileEpilogue(int) {}

  static __forceinline__ void prefetch_maps(const Arguments&) {}

  __forceinline__ void start_span(const Arguments& p, const Tile& first) {
    span = {Patch{p.extent, first, 0, 0}.row_at(0), first.column / span_width(p), first.column,
            int(p.extent.rows) - first.row,
            int(min(span_width(p), u32(p.extent.columns) - first.column))};
    reducer.start(p, span);
  }

  // wgmma ignores these zeros. Writing them tells the compiler that the previous tile's
  // accumulators are dead, so that the epilogue's results can reuse their registers.
  __forceinline__ void prepare(Accumulators& sums) const {
#pragma unroll
    for (auto& slab : sums)
#pragma unroll
      for (Accumulator& sum : slab) sum = 0;
  }

  __forceinline__ void apply(const Arguments& p, const Tile& tile, const HeldInputs& held,
                             const Accumulators& sums) {
    LaneValues<Places> values;
    for_each_patch(p, tile, sums, [&](const Patch& patch, const auto& products) {
      Fragment<Result> elements;
      evaluate_epilogue(p.epilogue, PatchInRegisters{{patch, held}, elements}, products);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i)
        values[patch.down / SLAB * 2 + i / 2 % 2].at[patch.right / 4 + i / 4 * 2 + i % 2] =
            elements.at[i];
    });
    reducer.add(p, span, tile.column - int(span.left), values);
  }

  __forceinline__ void end_span(const Arguments& p) { reducer.store(p, span); }
  __forceinline__ void drain() const {}
};

#include "persistent.cuh"
