// One chunk of a layer's product, on wgmma if USES_WGMMA is set and otherwise on mma.sync. The two
// have the same layouts of operands and accumulators, so nothing else in the kernel depends on it.

#include "inputs.cuh"
#include "mma.cuh"
#include "weights.cuh"

// In each 16 rows, a lane has four accumulators for each group of 8 columns: two columns
// of row g, and then the same two of row g + 8.
template <int GROUP_COUNT>
using Sums = float[WARP_ROWS / 16][4 * GROUP_COUNT];

// ptxas puts off arithmetic until its result is needed, and spills its operands meanwhile. A store
// that never executes, since the grid has one dimension, makes it compute these words here.
__forceinline__ void force_evaluation(const Vector<u32, 4>& words) {
  asm volatile(
      "{.reg .pred p; setp.gt.u32 p, %4, 1; @p st.shared.v4.u32 [%5], {%0, %1, %2, %3};}" ::"r"(
          words.at[0]),
      "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]), "r"(gridDim.y), "r"(0));
}

template <int FIRST_GROUP, int STOP_GROUP, class Each>
__forceinline__ void add_to(Each& sums, const Each& others) {
#pragma unroll
  for (int m = 0; m < WARP_ROWS / 16; ++m)
#pragma unroll
    for (int i = 4 * FIRST_GROUP; i < 4 * STOP_GROUP; ++i) sums[m][i] += others[m][i];
}

// Multiply the steps of 16 along K from FIRST to STOP, by the chunk at the shared address `chunk`.
// Add the products to `sums` if `accumulates` is set. With wgmma, this only starts the work.
// mma.sync may take only the groups from FIRST_GROUP to STOP_GROUP.
template <class S, int FIRST, int STOP, int GROUP_COUNT, int FIRST_GROUP = 0,
          int STOP_GROUP = GROUP_COUNT>
__forceinline__ void start_steps(Sums<GROUP_COUNT>& sums, const Inputs<S::K>& inputs, u32 chunk,
                                 bool accumulates) {
#pragma unroll
  for (auto& own_sums : sums)
#pragma unroll
    for (int i = 4 * FIRST_GROUP; i < 4 * STOP_GROUP; ++i)
      if (!USES_WGMMA && !accumulates) own_sums[i] = 0;
  for_each_part_product<PARTS>([&](int own_part, int part) {
#pragma unroll
    for (int step = FIRST; step < STOP; ++step) {
      using Layout = Chunk<S, 8 * GROUP_COUNT>;
      int start = part * Layout::PART_BYTES;
      if constexpr (USES_WGMMA) {
        // The swizzle does not move the first line of any eight.
        constexpr int STEP_BYTES = S::IS_K_MAJOR ? 32 : 16 * SWIZZLE_BYTES;
        u64 b =
            descriptor<S::IS_K_MAJOR>(chunk, (start + Layout::offset(0, 16 * step)) / STEP_BYTES);
        S::wgmma(sums[0], inputs.fragments[0][step].parts[own_part], b, accumulates);
        accumulates = true;
      } else {
#pragma unroll
        for (int group = FIRST_GROUP; group < STOP_GROUP; group += 2) {
          u32 row = lane() / 16 * 8, k = lane() / 8 % 2 * 8;
          (S::IS_K_MAJOR ? row : k) += lane() % 8;
          // The lane's offset and the fragment's have no bits in common but those of the swizzle.
          u32 own = Layout::offset(row, k), shared = Layout::offset(8 * group, 16 * step);
          auto b = load_matrices<!S::IS_K_MAJOR>((chunk + own ^ shared % SWIZZLE_BYTES) +
                                                 (start + shared - shared % SWIZZLE_BYTES));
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

// Set `sums` to the float32 product on mma.sync, still scaled. Tensor cores truncate, so no
// accumulator takes more than two steps. To spare registers, this takes a few groups at a time.
template <class S, int GROUP_COUNT, int GROUP = 0, int STEP = 0>
__forceinline__ void multiply_in_runs(Sums<GROUP_COUNT>& sums, const Inputs<S::K>& inputs,
                                      u32 chunk) {
  constexpr int STEPS = Inputs<S::K>::STEPS, STOP = STEP + 2 < STEPS ? STEP + 2 : STEPS;
  constexpr int AT_ONCE = STEPS > 4 ? 2 : 4;
  constexpr int STOP_GROUP = GROUP + AT_ONCE < GROUP_COUNT ? GROUP + AT_ONCE : GROUP_COUNT;
  Sums<GROUP_COUNT> run;
  start_steps<S, STEP, STOP, GROUP_COUNT, GROUP, STOP_GROUP>(STEP ? run : sums, inputs, chunk,
                                                             false);
  if constexpr (STEP > 0) add_to<GROUP, STOP_GROUP>(sums, run);
  __syncwarp();  // or else ptxas loads the operands of many runs at once, and spills
  if constexpr (STOP == STEPS && STEPS > 4)
#pragma unroll
    for (auto& own_sums : sums)
#pragma unroll
      for (int group = GROUP; group < STOP_GROUP; ++group)
        force_evaluation(bit_cast<Vector<Vector<u32, 4>, GROUP_COUNT>>(own_sums).at[group]);
  if constexpr (STOP < STEPS) multiply_in_runs<S, GROUP_COUNT, GROUP, STOP>(sums, inputs, chunk);
  else if constexpr (STOP_GROUP < GROUP_COUNT)
    multiply_in_runs<S, GROUP_COUNT, STOP_GROUP>(sums, inputs, chunk);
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
    u32 needs_redo = 0;
#pragma unroll
    for (int j = 0; j < 2 * GROUP_COUNT; ++j) needs_redo |= !isfinite(own(j)) << j;
    if (nan_rows >> i & 1) needs_redo = 0;
#pragma unroll 1
    while (__any_sync(~0u, needs_redo)) {
      int j = max(0, __ffs(needs_redo) - 1);
      auto [n, half] = WeightRow::of<S>(S::BRANCHES * LEFT + accumulator_column(j));
      float sum = 0;
#pragma unroll 1
      for (int k = 0; k < S::K; ++k) {
        int row = half + min(n, S::N - 1);
        auto w = S::IS_K_MAJOR ? element<typename S::Weight>(weight, Rows::row(row), k)
                               : element<typename S::Weight>(weight, Rows::row(k), row);
        sum = fmaf(inputs.at(i, k), convert<float>(w), sum);
      }
      sum += biases[accumulator_column(j)];
#pragma unroll
      for (int each = 0; each < 2 * GROUP_COUNT; ++each)
        if (needs_redo && each == j) own(each) = sum;
      needs_redo &= needs_redo - 1;
    }
  }
}

// The pre-activations of the COLUMNS columns of a layer's output from LEFT on.
template <class S, int LEFT, int COLUMNS>
class Product {
  static constexpr int GROUP_COUNT = S::BRANCHES * COLUMNS / 8, STEPS = Inputs<S::K>::STEPS;
  // On wgmma, float32 has two runs along K in flight, each with accumulators of its own.
  static constexpr int FIRST_RUN = PARTS == 1 || STEPS <= 2 ? STEPS : (STEPS + 1) / 2;
  Sums<GROUP_COUNT> sums, second_run;

  template <class Combine>
  __forceinline__ void with_biases(int layer, Combine combine) {
#pragma unroll
    for (int group = 0; group < GROUP_COUNT; ++group) {
      const float* own = biases_of<S>(layer) + S::BRANCHES * LEFT + accumulator_column(2 * group);
      float2 pair = *reinterpret_cast<const float2*>(own);
#pragma unroll
      for (auto& own_sums : sums)
#pragma unroll
        for (int e = 0; e < 4; ++e) combine(own_sums[4 * group + e], e % 2 ? pair.y : pair.x);
    }
  }

  __forceinline__ void pin_sums() {
    pin(sums);
    if constexpr (FIRST_RUN < STEPS) pin(second_run);
  }

  __forceinline__ void multiply(int layer, const Weights& weights, Inputs<S::K>& inputs) {
    constexpr bool STARTS_FROM_BIASES = HAS_BIASES && PARTS == 1;
    if constexpr (STARTS_FROM_BIASES)
      with_biases(layer, [](float& sum, float bias) { sum = bias; });
    u32 chunk = weights.acquire<S>(layer, S::BRANCHES * LEFT);
    if constexpr (USES_WGMMA) {
      // Without this the compiler would finish making the operands between the wgmma instructions.
      if constexpr (LEFT == 0)
#pragma unroll
        for (auto& fragment : inputs.fragments[0])
#pragma unroll
          for (auto& part : fragment.parts) pin(part.at);
      pin_sums();
      fence_for_products();
      start_steps<S, 0, FIRST_RUN, GROUP_COUNT>(sums, inputs, chunk, STARTS_FROM_BIASES);
      start_steps<S, FIRST_RUN, STEPS, GROUP_COUNT>(second_run, inputs, chunk, false);
      commit_products();
      weights.end_turn();
      wait_for_products<0>();
      pin_sums();
    } else if constexpr (PARTS == 1) {
      start_steps<S, 0, STEPS, GROUP_COUNT>(sums, inputs, chunk, STARTS_FROM_BIASES);
    } else {
      multiply_in_runs<S, GROUP_COUNT>(sums, inputs, chunk);
    }
  }

 public:
  // Starting the next chunk's product before this one's activation gains nothing on an H100.
  __forceinline__ void compute(const Arguments& p, int layer, Weights& weights,
                               Inputs<S::K>& inputs, LaneTile<float, COLUMNS> (&z)[S::BRANCHES]) {
    multiply(layer, weights, inputs);
    weights.release<S>();
    if constexpr (PARTS > 1) {
      if constexpr (USES_WGMMA && FIRST_RUN < STEPS) add_to<0, GROUP_COUNT>(sums, second_run);
      with_biases(layer, [](float& sum, float bias) { sum = fmaf(sum, EXACT_UNSCALE, bias); });
      bool is_suspect = false;
#pragma unroll
      for (auto& own_sums : sums) is_suspect |= may_be_non_finite(own_sums);
      const float* biases = biases_of<S>(layer) + S::BRANCHES * LEFT;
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
};
