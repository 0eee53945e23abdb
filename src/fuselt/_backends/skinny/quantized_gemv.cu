// A few rows by a quantised weight, whose codes stream from memory into registers once.
//
// The codes become half-precision terms exactly, or stay int8 if those of `x` are. Scales are
// applied to float32 sums: at the end or, if they vary along K, after each step. A warp has two
// tiles of 16 weight rows, which are the left operand of its mma. Under a gated activation, each
// is a branch.

#include "staged_input.cuh"
#include "strided_epilogue.cuh"
#include "vector_mma.cuh"

constexpr bool STAGES_SCALES = BLOCK_WIDTH || IS_INT4;
constexpr bool SUMS_BY_STEP = STAGES_SCALES || INPUT_BLOCK_WIDTH || PARTS > 1;
using Sum = Choose<sizeof(Term) == 1, int, float>;
using Total = Choose<SUMS_BY_STEP, float, Sum>;
template <class T>
using WarpSums = T[2][ROWS / 8][4];

struct alignas(8) StepScale {
  float scale;
  unsigned offset;  // for int4's zero point
};

struct Stage {
  StagedInput input;
  StepScale scales[TILE_N][STEPS + 1];  // the padding spreads a step's over the banks
};

struct alignas(16) FourTotals {
  Total at[4];
};

union Shared {
  Stage stages[2];
  FourTotals totals[WARPS_K][ROWS][TILE_N / 4 + 1];
};
static_assert(sizeof(Shared) == SHARED_BYTES);
extern __shared__ Shared shared[];
__shared__ float column_scales[TILE_N];

// The scales and zero points of a chunk. A thread has those of UNROLL steps of one row.
class ScaleLoader {
  int block_row;
  Scale scales[UNROLL];
  unsigned char zero_points[UNROLL];

  static __forceinline__ int row() { return threadIdx.x / WARPS_K; }
  static __forceinline__ int step(int turn) { return threadIdx.x % WARPS_K * UNROLL + turn; }

  static __forceinline__ int block_of(const Tile& tile, int chunk, int turn) {
    unsigned k = min(chunk + step(turn) * STEP, tile.end - 1);
    return BLOCK_WIDTH ? k / max(BLOCK_WIDTH, 1) : 0;
  }

  static __forceinline__ void prefetch(const char& byte) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(&byte));
  }

 public:
  __forceinline__ ScaleLoader(const Arguments& p, const Tile& tile)
      : block_row(unsigned(tile.weight_row(row())) / BLOCK_HEIGHT) {
    int block = block_of(tile, tile.first_term, 0);
    prefetch(entry<char>(p.scale, block_row, block));
    if (HAS_ZERO_POINT) prefetch(entry<char>(p.zero_point, block_row, block));
  }

  __forceinline__ void start(const Arguments& p, const Tile& tile, int chunk) {
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
      int block = block_of(tile, chunk, turn);
      scales[turn] = entry<Scale>(p.scale, block_row, block);
      zero_points[turn] = HAS_ZERO_POINT ? entry<unsigned char>(p.zero_point, block_row, block) : 8;
    }
  }

  __forceinline__ void finish(Stage& stage) const {
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn)
      stage.scales[row()][step(turn)] = {convert<float>(scales[turn]), offset_for<Term>(zero_points[turn])};
  }

  // For a weight whose rows have one scale each.
  __forceinline__ void finish_rows() const { column_scales[row()] = convert<float>(scales[0]); }
};

// Prefetches to L2 run ahead of the loads. They are safe whatever the previous kernel writes, so
// the first use the time until it ends.
struct Prefetcher {
  static constexpr int PIECE = CHUNK / PER_BYTE > 512 ? CHUNK / PER_BYTE : 512;  // bytes of a row
  const char* weight;
  int next, end;

  __forceinline__ Prefetcher(const Arguments& p, const Tile& tile)
      : weight(p.weight.data),
        next(tile.weight_row(threadIdx.x / WARPS_K) * int(p.weight.row_stride) + tile.first_term / PER_BYTE),
        end(next) {
    if (threadIdx.x % WARPS_K == 0 && blockIdx.z == 0 && p.prefetch_bytes)
      end += (tile.end - tile.first_term) / PER_BYTE & -16;
#pragma unroll 1
    for (int bytes = 0; bytes < p.prefetch_bytes; bytes += PIECE) advance();
  }

  __forceinline__ void advance() {
#if __CUDA_ARCH__ >= 900
    if (next >= end) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weight + next), "r"(min(PIECE, end - next)));
    next += PIECE;
#endif
  }
};

// A warp's weights and sums. Lane 4 * g + t has rows g and g + 8 of each tile.
class Warp {
  using Words = Vector<unsigned, LOAD_BYTES / 4>;

  int first_step, first_row, lane = threadIdx.x % 32;
  const char* weight;
  int rows[4];  // their offsets
  Words words[UNROLL][4];
  WarpSums<Total> totals = {};

  __forceinline__ int row_of(int i) const {
    return first_row + i / 2 * (BRANCHES == 2 ? COLUMNS : 16) + i % 2 * 8;
  }

  static __forceinline__ Words load_words(const char* address) {
    struct alignas(LOAD_BYTES) Aligned {
      Words words;
    };
    if constexpr (LOAD_BYTES < 16) return reinterpret_cast<const Aligned*>(address)->words;
    Vector<unsigned, 4> loaded;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(loaded.at[0]), "=r"(loaded.at[1]), "=r"(loaded.at[2]), "=r"(loaded.at[3])
                 : "l"(address));
    Words words;
    memcpy(&words, &loaded, LOAD_BYTES);
    return words;
  }

  template <class T>
  __forceinline__ void add_step(const Stage& stage, int turn, const StepScale (&scales)[4],
                                WarpSums<T>& sums) const {
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      Unit terms[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) terms[i] = decode<Code>(words[turn][i], unit, scales[i].offset);
#pragma unroll
      for (int part = PARTS - 1; part >= 0; --part)
#pragma unroll
        for (int j = 0; j < ROWS / 8; ++j) {
          uint4 input = stage.input.units[part][(first_step + turn) * UNITS + unit][32 * j + lane];
#pragma unroll
          for (int tile = 0; tile < 2; ++tile)
            multiply_tile(sums[tile][j], terms[2 * tile], terms[2 * tile + 1], bit_cast<Unit>(input));
        }
    }
  }

 public:
  __forceinline__ Warp(const Arguments& p, const Tile& tile)
      : first_step(threadIdx.x / 32 % WARPS_K * UNROLL),
        first_row(threadIdx.x / 32 / WARPS_K * (32 / BRANCHES) + threadIdx.x % 32 / 4),
        weight(p.weight.data) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = tile.weight_row(row_of(i)) * int(p.weight.row_stride);
  }

  __forceinline__ void load(const Tile& tile, int chunk, int turn) {
    unsigned k = chunk + (first_step + turn) * STEP + lane % 4 * LANE_TERMS;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[turn][i] = {};
      if (k < tile.end) words[turn][i] = load_words(weight + (rows[i] + int(k / PER_BYTE)));
    }
  }

  __forceinline__ void multiply(const Stage& stage, int turn) {
    StepScale scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales[i] = STAGES_SCALES ? stage.scales[row_of(i)][first_step + turn] : StepScale{1, 0};
    if constexpr (SUMS_BY_STEP) {
      WarpSums<Sum> sums = {};
      add_step(stage, turn, scales, sums);
      for_each_sum([&](int tile, int j, int e, int row, int i) {
        float sum = sums[tile][j][e];
        if (INPUT_BLOCK_WIDTH) sum *= stage.input.scales[first_step + turn][row];
        totals[tile][j][e] = fmaf(sum, scales[i].scale, totals[tile][j][e]);
      });
    } else {
      add_step(stage, turn, scales, totals);
    }
  }

  // Call `visit(tile, j, e, row of x, index of the weight's row)` for each element `[tile][j][e]`.
  template <class Visit>
  __forceinline__ void for_each_sum(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
      for (int j = 0; j < ROWS / 4; ++j)
        visit(i / 2, j / 2, i % 2 * 2 + j % 2, j / 2 * 8 + lane % 4 * 2 + j % 2, i);
  }

  __forceinline__ void store() const {
    for_each_sum([&](int tile, int j, int e, int row, int i) {
      shared->totals[first_step / UNROLL][row][row_of(i) / 4].at[row_of(i) % 4] = totals[tile][j][e];
    });
  }
};

// Add up the warps' and the slices' totals in a fixed order. The slices share out the results.
__forceinline__ void finish(const Arguments& p, const Tile& tile) {
  for (int item = blockIdx.x * THREADS + threadIdx.x; item < tile.rows * COLUMNS / 4;
       item += gridDim.x * THREADS) {
    int row = item / (COLUMNS / 4), column = item % (COLUMNS / 4) * 4;
    if (tile.left + column >= p.extent.columns) continue;
    Vector<float, 4> products[BRANCHES];
#pragma unroll
    for (int branch = 0; branch < BRANCHES; ++branch) {
      int place = branch * COLUMNS + column;
      Total totals[4] = {};
#pragma unroll 4
      for (int slice = 0; slice < gridDim.x; ++slice) {
        const Shared& theirs = of_slice(*shared, slice);
#pragma unroll
        for (int warp = 0; warp < WARPS_K; ++warp) {
          FourTotals part = theirs.totals[warp][row][place / 4];
#pragma unroll
          for (int i = 0; i < 4; ++i) totals[i] += part.at[i];
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& product = products[branch].at[i] = totals[i];
        if (HAS_INPUT_CODES && !INPUT_BLOCK_WIDTH) product = __fmul_rn(product, row_divisors[row].scale);
        if (!STAGES_SCALES) product = __fmul_rn(product, column_scales[place + i]);
      }
    }
    apply_strided_epilogue(p, tile.row(row), tile.left + column, products);
  }
}

KERNEL(Arguments p, BLOCKS_PER_SM) {
  Tile tile(p);
  if (tile.rows <= 0) return;  // the grid is for the most rows that the plan serves
  ScaleLoader scales(p, tile);
  Prefetcher prefetcher(p, tile);
  Warp warp(p, tile);
  wait_for_previous_kernel();

  InputLoader input;
  InputScale row_scale = {};
#pragma unroll
  for (int turn = 0; turn < UNROLL; ++turn) warp.load(tile, tile.first_term, turn);
  scales.start(p, tile, tile.first_term);
  constexpr bool HAS_ROW_SCALES = HAS_INPUT_CODES && !INPUT_BLOCK_WIDTH;
  if (HAS_ROW_SCALES && QUANTIZES) find_row_scales(p, tile);
  else if (HAS_ROW_SCALES && threadIdx.x < tile.rows)
    row_scale = element<InputScale>(p.x_scale, tile.row(threadIdx.x), 0);
  input.start(p, tile, tile.first_term);

#pragma unroll 1
  for (int chunk = tile.first_term, index = 0; chunk < tile.end; chunk += CHUNK, index ^= 1) {
    Stage& stage = shared->stages[index];
    input.finish(tile, chunk, stage.input);
    if (STAGES_SCALES) scales.finish(stage);
    __syncthreads();
    input.start(p, tile, chunk + CHUNK);
    if (STAGES_SCALES) scales.start(p, tile, chunk + CHUNK);
    if ((chunk - tile.first_term) % (Prefetcher::PIECE * PER_BYTE) == 0) prefetcher.advance();
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
      warp.multiply(stage, turn);
      warp.load(tile, chunk + CHUNK, turn);
    }
  }

  __syncthreads();
  warp.store();
  if (!STAGES_SCALES && threadIdx.x % WARPS_K == 0) scales.finish_rows();
  if (!QUANTIZES && threadIdx.x < ROWS) row_divisors[threadIdx.x].scale = convert<float>(row_scale);
  sync_slices();
  finish(p, tile);
  if (gridDim.x > 1) sync_slices();  // a block must not leave while others read its memory
}
