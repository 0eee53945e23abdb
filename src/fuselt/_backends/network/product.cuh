// One chunk of a layer's product, on wgmma if USES_WGMMA is set and otherwise on mma.sync. The two
// have the same layouts of operands and accumulators, so nothing else in the kernel depends on it.

#include "inputs.cuh"
#include "mma.cuh"
#include "warpgroup.cuh"
#include "weights.cuh"

// In each slab of 16 rows, a lane has four accumulators for each of the chunk's groups: two columns
// of row g, and then the same two of row g + 8.
template <int GROUP_COUNT>
using Sums = float[WARP_ROWS / 16][4 * GROUP_COUNT];

// Multiply the steps of 16 along K from FIRST to STOP, by the chunk at the shared address `chunk`.
// Add the products to `sums` if `accumulates` is set. With wgmma, this only starts the work.
template <class S, int FIRST, int STOP, int GROUP_COUNT>
__forceinline__ void start_steps(Sums<GROUP_COUNT>& sums, const Inputs<S::K>& inputs, u32 chunk,
                                 bool accumulates) {
  if (!USES_WGMMA && !accumulates) memset(sums, 0, sizeof(sums));
  for_each_part_product<PARTS>([&](int own_part, int part) {
#pragma unroll
    for (int step = FIRST; step < STOP; ++step) {
      int offset = part * PART_BYTES<S> + 2 * step * CORE_BYTES;
      if constexpr (USES_WGMMA) {
        u64 b = core_descriptor<CORE_BYTES, GROUP_BYTES<S>>(chunk, offset);
        S::wgmma(sums[0], inputs.fragments[0][step].parts[own_part], b, accumulates);
        accumulates = true;
      } else {
#pragma unroll
        for (int group = 0; group < GROUP_COUNT; group += 2) {
          int own = lane() / 16 * GROUP_BYTES<S> + lane() % 16 * 16;
          auto b = load_matrices<!S::IS_K_MAJOR>(chunk + own + (offset + group * GROUP_BYTES<S>));
#pragma unroll
          for (int i = 0; i < WARP_ROWS / 8; ++i) {
            float* upper = sums[i / 2] + 4 * (group + i % 2);
            mma<PartOf<Source>>(upper, upper + 2, inputs.fragments[i / 2][step].parts[own_part],
                                b.at[i % 2 * 2], b.at[i % 2 * 2 + 1]);
          }
        }
      }
    }
  });
}

// Call `start`, which starts some products into `sums`, and wait for them.
template <int K, class Start, class... Each>
__forceinline__ void run_products(Inputs<K>& inputs, Start start, Each&... sums) {
  if constexpr (USES_WGMMA) {
    // Without this the compiler would finish making the operands between the wgmma instructions.
#pragma unroll
    for (auto& fragment : inputs.fragments[0])
#pragma unroll
      for (auto& part : fragment.parts) pin(part.at);
    (pin(sums), ...);
    fence_for_products();
    start();
    commit_products();
    wait_for_products<0>();
    (pin(sums), ...);
  } else {
    start();
  }
}

// Set `sums` to the float32 product from step FIRST on, still scaled. Tensor cores truncate, so no
// accumulator takes more than RUN steps. wgmma has two runs in flight, which then cover any K.
template <class S, int GROUP_COUNT, int FIRST = 0>
__forceinline__ void multiply_parts(Sums<GROUP_COUNT>& sums, Inputs<S::K>& inputs, u32 chunk) {
  constexpr int STEPS = Inputs<S::K>::STEPS, RUN = USES_WGMMA && STEPS > 4 ? (STEPS + 1) / 2 : 2;
  if constexpr (FIRST + RUN >= STEPS) {
    start_steps<S, FIRST, STEPS, GROUP_COUNT>(sums, inputs, chunk, false);
  } else {
    Sums<GROUP_COUNT> later;
    auto start = [&] {
      multiply_parts<S, GROUP_COUNT, FIRST + RUN>(later, inputs, chunk);
      start_steps<S, FIRST, FIRST + RUN, GROUP_COUNT>(sums, inputs, chunk, false);
    };
    run_products(inputs, start, sums, later);
#pragma unroll
    for (int i = 0; i < sizeof(sums) / 4; ++i)
      sums[i / (4 * GROUP_COUNT)][i % (4 * GROUP_COUNT)] +=
          later[i / (4 * GROUP_COUNT)][i % (4 * GROUP_COUNT)];
  }
}

// The slow path of float32, for sums that are not finite. Either an operand is an infinity or NaN,
// which the parts cannot represent, or the scaled parts have overflowed. Such sums are computed
// again with FMAs, unless the row has a NaN, which has already made them all NaN.
template <class S, int LEFT, int GROUP_COUNT>
__forceinline__ void redo_non_finite(const Matrix& weight, const Inputs<S::K>& inputs,
                                     const float* biases, Sums<GROUP_COUNT>& z) {
  u32 nan_rows = inputs.nan_rows | shuffle_xor(inputs.nan_rows, 1);
  nan_rows |= shuffle_xor(nan_rows, 2);
#pragma unroll
  for (int i = 0; i < LANE_ROWS; ++i) {
    auto own = [&](int j) -> float& { return z[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2]; };
    u32 due = 0;
#pragma unroll
    for (int j = 0; j < 2 * GROUP_COUNT; ++j) due |= !isfinite(own(j)) << j;
    if (nan_rows >> i & 1) due = 0;
#pragma unroll 1
    while (__any_sync(~0u, due)) {
      int j = max(0, __ffs(due) - 1), half = j / 2 % S::BRANCHES * S::N;
      int n = LEFT + column_of(j / 2 / S::BRANCHES * 2 + j % 2);
      float sum = 0;
#pragma unroll 1
      for (int k = 0; k < S::K; ++k) {
        int row = half + min(n, S::N - 1);
        auto w = S::IS_K_MAJOR ? element<typename S::Weight>(weight, Rows::row(row), k)
                               : element<typename S::Weight>(weight, Rows::row(k), row);
        sum = fmaf(inputs.at(i, k), convert<float>(w), sum);
      }
      sum += biases[column_of(j)];
#pragma unroll
      for (int each = 0; each < 2 * GROUP_COUNT; ++each)
        if (due && each == j) own(each) = sum;
      due &= due - 1;
    }
  }
}

// Compute the pre-activations of the COLUMNS columns of a layer's output from LEFT on.
template <class S, int LEFT, int COLUMNS>
__forceinline__ void multiply(const Arguments& p, int layer, Weights& weights, Inputs<S::K>& inputs,
                              LaneTile<float, COLUMNS> (&z)[S::BRANCHES]) {
  constexpr int GROUP_COUNT = S::BRANCHES * COLUMNS / 8, STEPS = Inputs<S::K>::STEPS;
  const float* biases = biases_of<S>(layer) + S::BRANCHES * LEFT;
  Sums<GROUP_COUNT> sums;
  auto with_biases = [&](auto combine) {
#pragma unroll
    for (int group = 0; group < GROUP_COUNT; ++group) {
      float2 pair = *reinterpret_cast<const float2*>(biases + column_of(2 * group));
#pragma unroll
      for (auto& slab : sums)
#pragma unroll
        for (int e = 0; e < 4; ++e) combine(slab[4 * group + e], e % 2 ? pair.y : pair.x);
    }
  };
  if constexpr (PARTS == 1) {
    if constexpr (HAS_BIASES) with_biases([](float& sum, float bias) { sum = bias; });
    u32 chunk = weights.acquire<S>(layer, LEFT);
    run_products(
        inputs, [&] { start_steps<S, 0, STEPS, GROUP_COUNT>(sums, inputs, chunk, HAS_BIASES); },
        sums);
    weights.release();
  } else {
    u32 chunk = weights.acquire<S>(layer, LEFT);
    auto start = [&] { multiply_parts<S, GROUP_COUNT>(sums, inputs, chunk); };
    if constexpr (STEPS <= 2) run_products(inputs, start, sums);
    else start();
    weights.release();
    bool is_suspect = false;
    with_biases(
        [](float& sum, float bias) { sum = fmaf(sum, 1 / EXACT_SCALE / EXACT_SCALE, bias); });
#pragma unroll
    for (auto& slab : sums) is_suspect |= may_be_non_finite(slab);
    if (__builtin_expect(__any_sync(~0u, is_suspect), false))
      redo_non_finite<S, LEFT, GROUP_COUNT>(p.weights[layer], inputs, biases, sums);
  }
#pragma unroll
  for (int group = 0; group < GROUP_COUNT; ++group)
#pragma unroll
    for (int e = 0; e < 2 * LANE_ROWS; ++e)
      z[group % S::BRANCHES].at[e / 2 * COLUMNS / 4 + group / S::BRANCHES * 2 + e % 2] =
          sums[e / 4][4 * group + e % 4];
}
