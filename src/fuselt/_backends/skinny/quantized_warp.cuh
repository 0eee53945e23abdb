// A warp's rows of the weight, and its sums. Lane 4 * g + t has rows g and g + 8 of each tile,
// which are the left operand of the tensor cores.
//
// The codes come through the ring by cp.async. As plain loads, the compiler would sink them below
// the arithmetic that should hide them.

#include "staged_input.cuh"
#include "vector_mma.cuh"

constexpr bool SUMS_BY_STEP = HAS_STEP_SCALES || INPUT_BLOCK_WIDTH || PARTS > 1;
using Total = Choose<SUMS_BY_STEP, float, Accumulator>;

// Element `4 * j + e` is for row `g + e / 2 * 8` of the tile, and `8 * j + 2 * t + e % 2` of `x`.
template <class T>
using TileSums = T[4 * ROW_GROUPS];
using Words = Vector<unsigned, LOAD_BYTES / 4>;

// Add a unit of each tile's terms, and of `x`, to the sums; or if it `is_first`, to zero.
template <bool IN_WARPGROUPS = USES_WGMMA, class Sums>
__forceinline__ void add_unit(Sums (&sums)[TILES], const Unit (&terms)[2 * TILES], const Plane& plane,
                              bool is_first) {
  unsigned address = __cvta_generic_to_shared(&plane);
  if constexpr (IN_WARPGROUPS) {
    auto upper = bit_cast<Vector<unsigned, 4>>(terms[0]), lower = bit_cast<Vector<unsigned, 4>>(terms[1]);
    // No swizzle. In 16 bytes: from one 8 x 8 matrix to the next along K, and to the next rows'.
    u64 descriptor = (address & 0x3FFFF) / 16 | u64(ROWS) << 16 | u64(8) << 32;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      wgmma(sums[0], {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]},
            descriptor + i * ROWS, !is_first || i > 0);
  } else {
#pragma unroll
    for (int j = 0; j < ROW_GROUPS; ++j) {
      uint4 input;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(input.x), "=r"(input.y), "=r"(input.z), "=r"(input.w)
                   : "r"(address + 16 * (lane() / 8 * ROWS + 8 * j + lane() % min(ROWS, 8))));
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        auto& four = reinterpret_cast<Accumulator(&)[4]>(sums[tile][4 * j]);
#pragma unroll
        for (Accumulator& sum : four) sum = is_first ? 0 : sum;
        multiply_tile(four, terms[2 * tile], terms[2 * tile + 1], bit_cast<Unit>(input));
      }
    }
  }
}

__forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

template <class T>
__forceinline__ void wait_for_sums(TileSums<T> (&sums)[TILES]) {
  if constexpr (USES_WGMMA && same<T, float>) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler does not know that the wait changes them, and might move a use above it.
#pragma unroll
    for (T& sum : sums[0]) pin(sum);
  }
}

class Warp {
 public:
  int index = warp();
  TileSums<Total> totals[TILES] = {};

 private:
  const Shared& shared;
  const char* next;     // the lane's place in the next round to be copied, in the weight's first row
  int rows[2 * TILES];  // the offsets of its own
  int terms_left, stage = 0;

  __forceinline__ int row_of(int i) const { return 16 * first_tile() + 8 * i + lane() / 4; }

  template <class T>
  __forceinline__ void add_step(int step, int turn, const StepScale (&scales)[2 * TILES],
                                TileSums<T> (&sums)[TILES]) const {
    struct alignas(LOAD_BYTES) AlignedWords {
      Words words;
    } codes[2 * TILES];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      codes[i] = reinterpret_cast<AlignedWords*>(&shared.ring[stage][index][i][lane() & ~3])[4 * turn + lane() % 4];
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      Unit terms[2 * TILES];
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) terms[i] = decode<Code>(codes[i].words, unit, scales[i].offset);
#pragma unroll
      for (int part = PARTS - 1; part >= 0; --part)
        add_unit(sums, terms, shared.planes[step][unit][part], SUMS_BY_STEP && unit == 0 && part == PARTS - 1);
    }
    wait_for_sums(sums);
  }

  __forceinline__ void multiply_step(int step, int turn) {
    StepScale scales[2 * TILES];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      scales[i] = HAS_STEP_SCALES ? shared.scales[step][row_of(i)] : StepScale{1, 0};
    if constexpr (SUMS_BY_STEP) {
      TileSums<Accumulator> sums[TILES] = {};
      add_step(step, turn, scales, sums);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
        for (int i = 0; i < 4 * ROW_GROUPS; ++i) {
          float sum = sums[tile][i];
          if (INPUT_BLOCK_WIDTH)
            sum *= shared.input_scales[step][(i / 4 * 8 + lane() % 4 * 2 + i % 2) % ROWS];
          totals[tile][i] = fmaf(sum, scales[2 * tile + i / 2 % 2].scale, totals[tile][i]);
        }
    } else {
      add_step(step, turn, scales, totals);
    }
  }

 public:
  __forceinline__ int first_tile() const { return index % WARPS_N * TILES; }
  __forceinline__ int place_in_round() const { return index / WARPS_N; }

  __forceinline__ Warp(const Arguments& p, const Tile& tile, const Shared& shared) : shared(shared) {
    int k = tile.first_term + place_in_round() * WARP_STEPS * STEP + lane() % 4 * 16 * PER_BYTE;
    next = p.weight.data + k / PER_BYTE, terms_left = tile.end - k;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      rows[i] = tile.weight_row(row_of(i)) * int(p.weight.row_stride);
  }

  // Have L2 fetch the rounds that are next to be copied.
  __forceinline__ void prefetch(int rounds) const {
#pragma unroll 1
    for (int k = 0; k < min(rounds * ROUND, terms_left); k += ROUND)
#pragma unroll
      for (int row : rows) prefetch_to_l2(next + (row + k / PER_BYTE));
  }

  // Start to copy the next round to the stage that is free. Past the slice's end it is zeros.
  __forceinline__ void copy_round() {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      unsigned to = __cvta_generic_to_shared(&shared.ring[stage][index][i][lane()]);
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(next + rows[i]),
                   "r"(terms_left > 0 ? 16 : 0)
                   : "memory");
    }
    asm volatile("cp.async.commit_group;");
    next += ROUND / PER_BYTE, terms_left -= ROUND;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

  __forceinline__ void fill_ring() {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) copy_round();
  }

  // Multiply the oldest round in the ring, which is that of this number in the phase.
  __forceinline__ void multiply_round(int round) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    if (WARP_STEPS > 1) __syncwarp();  // lanes then read each other's copies
#pragma unroll
    for (int turn = 0; turn < WARP_STEPS; ++turn)
      multiply_step((round * WARPS_K + place_in_round()) * WARP_STEPS + turn, turn);
    if (WARP_STEPS > 1) __syncwarp();
    copy_round();
  }
};
