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

// The `memory` of `evaluate_epilogue`, for the COLUMNS columns of a layer's output from LEFT on.
template <class S, int LEFT, int COLUMNS>
struct ChunkMemory {
  static constexpr int VALID = S::N - LEFT < COLUMNS ? S::N - LEFT : COLUMNS;
  // A backward pass loads what the forward pass has saved before the product, to hide the latency.
  // The last chunk of a wide float32 layer has no registers for that.
  static constexpr bool LOADS_EARLY =
      S::SAVED_OPERAND > 0 && (PARTS == 1 || S::K <= 64 || LEFT + COLUMNS < S::N);

  template <auto NAME>
  static constexpr bool is_aligned = S::ALIGNED_OPERANDS >> int(NAME) & 1;
  template <auto NAME, class T>
  using Load = TileLoad<T, COLUMNS, VALID, is_aligned<NAME>>;

  const Rows& rows;
  LaneTile<typename S::Result, COLUMNS> out;
  Load<S::SAVED_OPERAND, typename S::Result> saved;

  __forceinline__ ChunkMemory(const Arguments& p, int layer, const Rows& rows) : rows(rows) {
    if constexpr (LOADS_EARLY) saved = {p.saved[layer].matrix, rows, LEFT};
  }

  template <auto NAME, class T>
  __forceinline__ LaneTile<T, COLUMNS> load(const Matrix& matrix, int) {
    if constexpr (LOADS_EARLY && int(NAME) == S::SAVED_OPERAND) return saved.values();
    else return Load<NAME, T>(matrix, rows, LEFT).values();
  }

  template <auto NAME, class T>
  __forceinline__ void store(const Matrix& matrix, int branch, LaneTile<T, COLUMNS> values) {
    constexpr bool IS_OUT = int(NAME) == 0;
    if constexpr (!IS_OUT || S::STORES)
      store_tile<T, COLUMNS, VALID, is_aligned<NAME>>(matrix, rows, branch * S::N + LEFT, values);
    if constexpr (IS_OUT) out = values;
  }
};

// ReLU comes free with the conversion to a half type, and keeps NaN. ptxas does not always see
// that.
template <class T, int N>
__forceinline__ Vector<T, N> rectified(const Vector<float, N>& z) {
  Vector<u32, N / 2> pairs;
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    if constexpr (same<T, f16>)
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;"
          : "=r"(pairs.at[i])
          : "f"(z.at[2 * i + 1]), "f"(z.at[2 * i]));
    else
      asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;"
          : "=r"(pairs.at[i])
          : "f"(z.at[2 * i + 1]), "f"(z.at[2 * i]));
  return bit_cast<Vector<T, N>>(pairs);
}

// ptxas would put off a cheap activation until the next layer, and keep every chunk's accumulators
// until then. A store that never executes, since `batches` is always 1, makes it compute them here.
template <int COLUMNS, class Tile>
__forceinline__ void force_evaluation(const Arguments& p, const Tile& tile) {
#pragma unroll
  for (int j = 0; j < COLUMNS / 4; j += 4) {
    auto words = LeftFragment<Source>::of(tile.at + j, tile.at + COLUMNS / 4 + j).parts[0];
    asm volatile(
        "{.reg .pred p; setp.eq.s64 p, %4, 0; @p st.shared.v4.u32 [%5], {%0, %1, %2, %3};}" ::"r"(
            words.at[0]),
        "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]), "l"(p.extent.batches), "r"(0));
  }
}

// Compute a layer's outputs from column LEFT on, into `outputs`.
template <class S, int LEFT = 0>
__forceinline__ void run_chunks(const Arguments& p, int layer, const Rows& rows, Weights& weights,
                                Inputs<S::K>& inputs, LaneTile<Source, padded(S::N)>& outputs) {
  constexpr int WIDTH = padded(S::N), MOST = CHUNK / S::BRANCHES;
  constexpr int COLUMNS = WIDTH - LEFT < MOST ? WIDTH - LEFT : MOST, RIGHT = LEFT + COLUMNS;
  ChunkMemory<S, LEFT, COLUMNS> memory(p, layer, rows);
  LaneTile<float, COLUMNS> z[S::BRANCHES];
  Product<S, LEFT, COLUMNS>().compute(p, layer, weights, inputs, z);
  auto& out = memory.out;
  if constexpr (S::IS_LAST) last::evaluate_epilogue(p.last, memory, z);
  else if constexpr (S::IS_PLAIN_RELU)
    memory.template store<0>(p.hidden[layer].out, 0, rectified<Source>(z[0]));
  else hidden::evaluate_epilogue(p.hidden[layer], memory, z);
  if constexpr (S::SUMS_COLUMNS)
    add_column_sums<COLUMNS>(column_offset<S>(layer) + LEFT, rows, out);
  if constexpr (!S::IS_LAST) {
    // An activation of padding need not be zero, or even finite.
#pragma unroll
    for (int i = 0; i < LANE_ROWS * COLUMNS / 4; ++i)
      if (int j = i % (COLUMNS / 4);
          LEFT + j / 2 * 8 + 8 > S::N && LEFT + accumulator_column(j) >= S::N)
        out.at[i] = {};
    if constexpr (USES_WGMMA && PARTS == 1 && RIGHT < WIDTH) force_evaluation<COLUMNS>(p, out);
#pragma unroll
    for (int i = 0; i < LANE_ROWS * COLUMNS / 4; ++i)
      outputs.at[(i / (COLUMNS / 4) * WIDTH + LEFT) / 4 + i % (COLUMNS / 4)] = out.at[i];
  }
  if constexpr (RIGHT < WIDTH) run_chunks<S, RIGHT>(p, layer, rows, weights, inputs, outputs);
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
  Weights weights(warp);
  // Streamed weights must be released by every warp, even one that has no rows left.
  for (i64 top = block_top(); top + (STREAMS ? 0 : group_offset) < p.extent.rows;
       top += pass_rows()) {
    i64 own = top + group_offset + warp % GROUP_WARPS * WARP_ROWS;
    Rows rows(p.extent, own), next_rows(p.extent, own + pass_rows());
    if (STREAMS && top + group_offset >= p.extent.rows) {
      weights.skip_pass();
      continue;
    }
    auto x = TileLoad<XSource, padded(K), K, X_ALIGNED>(p.x.matrix, rows, 0).values();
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
