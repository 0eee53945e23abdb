// The interface between a fused GEMM and a reduction. The GEMM sweeps across a span (one group of
// columns) tile by tile, and hands each tile's values to a `Reducer<Places>` in registers:
// - `start(p, span)` empties it.
// - `add(p, span, offset, values)` takes in the tile that begins `offset` columns into the span.
// - `store(p, span)` writes the rows' partial results. The whole warp must call all three.
//
// `Places` says which values a lane holds: those in its ROWS rows `row(i)` and its COLUMNS columns
// `column(j)`, both in increasing order. LANES consecutive lanes hold the same rows.
//
// This file has the reducer for reduction.cuh. top_k.cuh and chain.cuh have the others.

#include "matrix.cuh"
#include "warp.cuh"

// A warp's rows of one group of columns. Only the first `rows` and `columns` are in the matrix.
struct Span {
  Row top;
  i64 group, left;
  int rows, columns;

  __forceinline__ Row row(int offset) const { return top.moved_to(top.index + offset); }
};

template <class Places>
using LaneValues = Vector<Result, Places::COLUMNS>[Places::ROWS];

// Replace the values that lie past the span's last column.
template <class Places>
__forceinline__ void fill_edge(const Span& span, int offset, LaneValues<Places>& values,
                               Result filler) {
  if (offset + Places::COLUMNS * Places::LANES <= span.columns) return;
#pragma unroll
  for (int j = 0; j < Places::COLUMNS; ++j)
#pragma unroll
    for (auto& row : values)
      if (offset + Places::column(j) >= span.columns) row.at[j] = filler;
}

template <class State, class Places>
class OneValueReducer {
  State states[Places::ROWS];

 public:
  __forceinline__ void start(const Arguments&, const Span&) {
#pragma unroll
    for (State& state : states) state = State::empty();
  }

  __forceinline__ void add(const Arguments&, const Span& span, int offset,
                           LaneValues<Places>& values) {
    fill_edge<Places>(span, offset, values, State::neutral());
#pragma unroll
    for (int i = 0; i < Places::ROWS; ++i)
      states[i].add(values[i], [&](int j) { return offset + Places::column(j); });
  }

  // After the merge, the lanes that share rows hold the same states, so each stores another row.
  __forceinline__ void store(const Arguments& p, const Span& span) {
    static_assert(Places::ROWS <= Places::LANES);
    State own = State::empty();
    int place = lane() % Places::LANES;
#pragma unroll
    for (int i = 0; i < Places::ROWS; ++i) {
      merge_lanes(states[i], Places::LANES);
      if (place == i) own = states[i];
    }
    if (place < Places::ROWS && Places::row(place) < span.rows)
      own.store(p.partials, span.row(Places::row(place)), span.group);
  }
};
