// Several narrow layers in one kernel. Each warp takes WARP_ROWS rows through all of them. One
// layer's accumulators are, register for register, the next one's left operand (see fragments.cuh),
// so the activations never leave the registers. The weights are in shared memory; see weights.cuh.
//
// A layer is computed CHUNK columns at a time, so that few accumulators are live at once. Its
// epilogue is in the namespace `hidden`, or `last` for the last layer. The same kernel runs a
// backward pass, as a network of the transposed weights whose activations are gradients.
//
// `Segment<I>` describes COUNT consecutive layers of one shape, from layer FIRST on, which share
// their code. A layer has K inputs and N outputs, and its weight has BRANCHES * N rows. Both widths
// are padded with zeros to multiples of 16.
//
// Upper-case names and types that no header declares are set at compile time by launch.py.

#include "column_sums.cuh"
#include "product.cuh"

// The `memory` of `evaluate_epilogue`, for the COLUMNS columns of a layer's output from `left` on.
template <class S, int LEFT, int COLUMNS>
struct ChunkMemory {
  static constexpr int VALID = S::N - LEFT < COLUMNS ? S::N - LEFT : COLUMNS;
  const Rows& rows;
  LaneTile<typename S::Result, COLUMNS>& out;

  template <auto NAME>
  static constexpr bool is_aligned = S::ALIGNED_OPERANDS >> int(NAME) & 1;

  template <auto NAME, class T>
  __forceinline__ LaneTile<T, COLUMNS> load(const Matrix& matrix, int) const {
    return load_tile<T, COLUMNS, VALID, is_aligned<NAME>>(matrix, rows, LEFT);
  }

  template <auto NAME, class T>
  __forceinline__ void store(const Matrix& matrix, int branch, LaneTile<T, COLUMNS> values) const {
    constexpr bool IS_OUT = int(NAME) == 0;
    if constexpr (!IS_OUT || S::STORES)
      store_tile<T, COLUMNS, VALID, is_aligned<NAME>>(matrix, rows, branch * S::N + LEFT, values);
    if constexpr (IS_OUT) out = values;
  }
};

// Compute a layer's outputs from column LEFT on, into `outputs`.
template <class S, int LEFT = 0>
__forceinline__ void run_chunks(const Arguments& p, int layer, const Rows& rows, Weights& weights,
                                Inputs<S::K>& inputs, LaneTile<Source, padded(S::N)>& outputs) {
  constexpr int WIDTH = padded(S::N), COLUMNS = chunk_columns<S>(LEFT);
  LaneTile<float, COLUMNS> z[S::BRANCHES];
  multiply<S, LEFT, COLUMNS>(p, layer, weights, inputs, z);
  LaneTile<typename S::Result, COLUMNS> out;
  ChunkMemory<S, LEFT, COLUMNS> memory{rows, out};
  if constexpr (S::IS_LAST) last::evaluate_epilogue(p.last, memory, z);
  else hidden::evaluate_epilogue(p.hidden[layer], memory, z);
  if constexpr (S::SUMS_COLUMNS)
    add_column_sums<COLUMNS>(column_offset<S>(layer) + LEFT, rows, out);
  if constexpr (!S::IS_LAST) {
    // An activation of padding need not be zero, or even finite.
#pragma unroll
    for (int i = 0; i < LANE_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS / 4; ++j) {
        bool exists = LEFT + j / 2 * 8 + 8 <= S::N || LEFT + column_of(j) < S::N;
        outputs.at[(i * WIDTH + LEFT) / 4 + j] = exists ? out.at[i * COLUMNS / 4 + j] : Source{};
      }
  }
  if constexpr (LEFT + COLUMNS < WIDTH)
    run_chunks<S, LEFT + COLUMNS>(p, layer, rows, weights, inputs, outputs);
}

template <int I = 0>
__forceinline__ void run_segments(const Arguments& p, const Rows& rows, const Rows& next_rows,
                                  Weights& weights, Inputs<Segment<I>::K> inputs) {
  using S = Segment<I>;
  auto run = [&](int layer) {
    if constexpr (READS_SAVED)
      prefetch(p.saved[S::IS_LAST ? 0 : layer + 1], S::IS_LAST ? next_rows : rows);
    LaneTile<Source, padded(S::N)> outputs;
    run_chunks<S>(p, layer, rows, weights, inputs, outputs);
    return outputs;
  };
  if constexpr (S::IS_LAST) {
    run(S::FIRST);
  } else if constexpr (S::COUNT == 1) {
    run_segments<I + 1>(p, rows, next_rows, weights, Inputs<S::N>(run(S::FIRST)));
  } else {
#pragma unroll 1
    for (int layer = S::FIRST; layer < S::FIRST + S::COUNT; ++layer)
      inputs = Inputs<S::N>(run(layer));
    run_segments<I + 1>(p, rows, next_rows, weights, inputs);
  }
}

// The warps that multiply together, one or a warpgroup, take GROUP_ROWS rows at a time. These go to
// the blocks first, so that a few rows are spread over as many SMs as possible.
constexpr int GROUP_WARPS = USES_WGMMA ? 4 : 1, GROUP_ROWS = GROUP_WARPS * WARP_ROWS;
__forceinline__ i64 block_top() { return i64(blockIdx.x) * GROUP_ROWS; }
__forceinline__ i64 pass_rows() { return i64(gridDim.x) * CONSUMER_WARPS * WARP_ROWS; }

__forceinline__ void consume(const Arguments& p, int warp) {
  constexpr int K = Segment<0>::K;
  i64 group_offset = i64(warp / GROUP_WARPS) * gridDim.x * GROUP_ROWS;
  Weights weights;
  // Streamed weights must be released by every warp, even one that has no rows left.
  for (i64 top = block_top(); top + (STREAMS ? 0 : group_offset) < p.extent.rows;
       top += pass_rows()) {
    i64 own = top + group_offset + warp % GROUP_WARPS * WARP_ROWS;
    Rows rows(p.extent, own), next_rows(p.extent, own + pass_rows());
    if (STREAMS && top + group_offset >= p.extent.rows) {
      weights.skip_pass();
      continue;
    }
    auto x = load_tile<XSource, padded(K), K, X_ALIGNED>(p.x.matrix, rows, 0);
    prefetch(p.x, next_rows);
    run_segments(p, rows, next_rows, weights, Inputs<K>(convert_all<Source>(x)));
  }
  if constexpr (SUMS_COLUMNS) store_column_sums(p);
}

// `setmaxnreg` works only if the launch bounds give the number of blocks per SM, here one.
KERNEL(Arguments p, 1) {
  int warp = warp_index();
  if constexpr (SUMS_COLUMNS) clear_column_sums();
  wait_for_previous_kernel();
  if (block_top() >= p.extent.rows && !SUMS_COLUMNS) return;
  prepare_weights(p);
  if (STREAMS && warp >= CONSUMER_WARPS) {
    if constexpr (STREAMS && USES_WGMMA) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    stream_weights(p, (p.extent.rows - block_top() + pass_rows() - 1) / pass_rows());
  } else {
    if constexpr (STREAMS && USES_WGMMA) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    consume(p, warp);
  }
}
