// One warp's main loop in quantized_gemv.cu. gemv_layout.cuh defines a phase, a round, a step and a
// unit, which are successively smaller ranges of K. The weight is the A operand of mma.sync, so
// lane 4 * g + t handles rows g and g + 8 of each 16-row tile.
//
// The quantised weights go through a cp.async ring buffer. If they were plain loads, the compiler
// would move them below the arithmetic that is meant to hide their latency.

#include "staged_input.cuh"
#include "totals.cuh"
#include "vector_mma.cuh"

template <class T>
using WarpSums = Fragment<T>[TILES];
using WarpScales = StepScale[2 * TILES];

// With 32 rows of a floating-point `x` and group scales, unrolling a round's steps spills
// registers. It does not for groups of 16, where each step is a loop of its own. With an 8-bit `x`,
// the rolled loop spills more than the unrolled one.
constexpr bool STEPS_WOULD_SPILL =
    ROWS == 32 && HAS_STEP_SCALES && !HAS_INPUT_CODES && SCALES_PER_STEP == 1;
constexpr int UNROLLED_STEPS = STEPS_WOULD_SPILL ? 1 : WARP_STEPS;

// Accumulate one step. `turn` is the step's index among this warp's steps in the round, and
// `first_unit` is the unit of `input` at which the step starts. Where a step has two scales, only
// the lanes of the one numbered `half` add anything.
template <class T>
__forceinline__ void add_step(WarpSums<T>& sums, WarpCodes& codes, const WarpScales& scales,
                              int turn, int half, InputRound& input, int first_unit) {
  struct alignas(LOAD_BYTES) Words {
    Vector<unsigned, LOAD_BYTES / 4> words;
  } own[2 * TILES];
  int t = lane() % 4, byte = (4 * turn + t) * LOAD_BYTES;
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i)
    own[i] = reinterpret_cast<const Words*>(
        &codes.at(8 * i + lane() / 4, byte / 16))[byte % 16 / LOAD_BYTES];
#pragma unroll
  for (int unit = 0; unit < UNITS; ++unit) {
    Unit terms[2 * TILES];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      terms[i] = decode<Code>(own[i].words, unit, scales[i].offset);
#pragma unroll
    for (int part = PARTS - 1; part >= 0; --part)
#pragma unroll
      for (int j = 0; j < ROW_GROUPS; ++j) {
        uint4 stored = input.at((8 * j + lane() / 4) % ROWS, first_unit + t * UNITS + unit, part);
        Unit x = in_decoded_order(SCALES_PER_STEP == 1 || t / 2 == half ? stored : uint4{});
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
          multiply_tile(reinterpret_cast<T(&)[4]>(sums[tile][4 * j]), terms[2 * tile],
                        terms[2 * tile + 1], x);
      }
  }
}

class Warp {
 public:
  int index = warp_index();
  WarpSums<Total> totals = {};

 private:
  const Arguments& p;
  const Tile& tile;
  const Shared& shared;
  // Consecutive lanes copy consecutive 16-byte pieces of one weight row.
  static constexpr int COPIED_ROWS = 32 / PIECES, COPIES = 16 * TILES / COPIED_ROWS;
  int rows[COPIES];     // the byte offsets of the weight rows that this lane copies
  int next, stage = 0;  // the first k of the next round to copy, and the stage that it fills

  __forceinline__ int row_of(int i) const { return 16 * first_tile() + 8 * i + lane() / 4; }

  template <bool BY_STEP = SUMS_BY_STEP>
  __forceinline__ void multiply_step(int round, int turn, int half) {
    int in_round = place_in_round() * WARP_STEPS + turn, step = round * (ROUND / STEP) + in_round;
    WarpScales scales;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      scales[i] = HAS_STEP_SCALES ? shared.scales[step * SCALES_PER_STEP + half][row_of(i)]
                                  : StepScale{1, 0};
    auto add_to = [&](auto& sums) {
      InputRound& input = shared.input[STREAMS_INPUT ? stage : round];
      add_step(sums, shared.ring[stage][index], scales, turn, half, input, in_round * 4 * UNITS);
    };
    if constexpr (BY_STEP) {
      WarpSums<Accumulator> sums = {};
      add_to(sums);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
        for (int i = 0; i < 4 * ROW_GROUPS; ++i) {
          float sum = sums[tile][i], scale = scales[2 * tile + i / 2 % 2].scale;
          if (INPUT_BLOCK_WIDTH) {
            int row = (i / 4 * 8 + lane() % 4 * 2 + i % 2) % ROWS;
            totals[tile][i] += times_both(sum, scale, shared.input_scales[step][row]);
          } else {
            totals[tile][i] = fmaf(sum, scale, totals[tile][i]);
          }
        }
    } else {
      add_to(totals);
    }
  }

  // Start copying the next round, and advance `stage` to the oldest round in the ring buffer.
  __forceinline__ void copy_round() {
    if (next < tile.end) {
      int piece = lane() % PIECES, k = next + (place_in_round() * PIECES + piece) * 16 * PER_BYTE;
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        copy_async<16>(&shared.ring[stage][index].at(i * COPIED_ROWS + lane() / PIECES, piece),
                       p.weight.data + (rows[i] + (k >> PER_BYTE - 1)), k < tile.end);
      if constexpr (STREAMS_INPUT) stream_input(p, tile, next, shared.input[stage]);
    }
    commit_copies();
    next += ROUND, stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

 public:
  __forceinline__ int first_tile() const { return index % WARPS_N * TILES; }
  __forceinline__ int place_in_round() const { return index / WARPS_N; }

  __forceinline__ Warp(const Arguments& p, const Tile& tile, const Shared& shared)
      : p(p), tile(tile), shared(shared), next(tile.first_k) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      rows[i] = tile.weight_row(16 * first_tile() + i * COPIED_ROWS + lane() / PIECES) *
                int(p.weight.row_stride);
  }

  __forceinline__ void fill_ring() {
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) copy_round();
  }

  // Multiply the oldest round in the ring buffer. `round` is its index within the phase.
  __forceinline__ void multiply_round(int round) {
    wait_for_copies<STAGES - 2>();
    if (STREAMS_INPUT) __syncthreads();
    else __syncwarp();
    copy_round();
#pragma unroll UNROLLED_STEPS
    for (int turn = 0; turn < WARP_STEPS; ++turn)
#pragma unroll 1  // unrolled, the two halves spill registers
      for (int half = 0; half < SCALES_PER_STEP; ++half) multiply_step(round, turn, half);
  }
};
