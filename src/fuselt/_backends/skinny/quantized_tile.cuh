// How quantized_gemv.cu shares out its work and its shared memory. quantized_tiling.py has the same
// sums.
//
// A block multiplies ROWS rows of `x` by TILE_N rows of the weight, over one slice of K. A warp has
// TILES tiles of 16 weight rows, and in each round takes ROW_BYTES of every one. WARPS_K warps
// share out a round. A step is the terms that share every scale, of which four lanes have
// LOAD_BYTES each. A unit is the 16 bytes of `Term` that two mma instructions take from a lane.

#include "matrix.cuh"

constexpr bool IS_INT4 = same<Code, int4_pair>, HAS_STEP_SCALES = BLOCK_WIDTH || IS_INT4;
constexpr int PER_BYTE = IS_INT4 ? 2 : 1, LANE_TERMS = LOAD_BYTES * PER_BYTE;
constexpr int UNIT_TERMS = 16 / sizeof(Term), UNITS = LANE_TERMS / UNIT_TERMS;
constexpr int WARPS = THREADS / 32, WARPS_K = WARPS / WARPS_N;
constexpr int STEP = 4 * LANE_TERMS, PIECES = ROW_BYTES / 16;
constexpr int WARP_STEPS = ROW_BYTES / (4 * LOAD_BYTES);  // in a round
constexpr int ROUND = WARPS_K * WARP_STEPS * STEP;
constexpr int TILE_N = 16 * TILES * WARPS_N, COLUMNS = TILE_N / BRANCHES;  // those of the result
constexpr int ROW_GROUPS = (ROWS + 7) / 8;
// A float32 `x` is cut in three bfloat16 parts, which add up to it exactly.
constexpr int PARTS = same<InputCode, float> ? 3 : 1;

using Unit = Vector<Term, UNIT_TERMS>;

__forceinline__ int lane() { return threadIdx.x % 32; }
__forceinline__ int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform

// The next two permute 16-byte pieces to spread them over the banks, but only within 128 bytes: a
// cp.async whose neighbouring lanes write to different lines runs at half the speed.

// One warp's codes in one round.
class WarpCodes {
  uint4 pieces[16 * TILES][PIECES];

 public:
  __forceinline__ uint4& at(unsigned row, unsigned piece) {
    return pieces[row][(piece ^ row % 2 * 4 ^ row / 2 % 4) % PIECES];
  }
};

// The units of `x` in one round. For wgmma they lie as TMA's 128-byte swizzle would leave them.
class InputRound {
  static constexpr int ACROSS = ROUND / UNIT_TERMS;
  uint4 units[PARTS * ROWS * ACROSS];

 public:
  __forceinline__ uint4& at(unsigned row, unsigned unit, int part = 0) {
    if (USES_WGMMA) return units[(unit / 8 * ROWS + row) * 8 + (unit ^ row) % 8];
    return units[(part * ROWS + row) * ACROSS + (unit ^ (unit & 8) >> 2 ^ row % 2)];
  }
};

struct alignas(8) StepScale {
  float scale;
  unsigned offset;  // for int4's zero point
};

extern __shared__ __align__(1024) uint4 shared_memory[];

// A ring of rounds of the weight; `x`, as such a ring if it STREAMS_INPUT and else for one phase of
// K; and the scales for each step of that phase.
struct Shared {
  WarpCodes (*ring)[WARPS];
  InputRound* input;
  StepScale (*scales)[TILE_N + 2];
  float (*input_scales)[ROWS];

  __forceinline__ explicit Shared(int phase_terms)
      : ring(decltype(ring)(shared_memory)),
        input(decltype(input)(ring + STAGES)),
        scales(decltype(scales)(input + (STREAMS_INPUT ? STAGES : phase_terms / ROUND))),
        input_scales(decltype(input_scales)(scales + phase_terms / STEP * HAS_STEP_SCALES)) {}
};

// This block's part. The blocks of a cluster, along x, have the slices of one tile.
struct Tile {
  const Extent& extent;
  int top, rows, left, first_term, end;

  __forceinline__ explicit Tile(const Arguments& p)
      : extent(p.extent),
        top(blockIdx.z * ROWS),
        rows(min(int(extent.batches * extent.rows) - top, ROWS)),
        left(blockIdx.y * COLUMNS),
        first_term(blockIdx.x * p.slice_terms),
        end(min(first_term + p.slice_terms, p.k)) {}

  // The rows of all the matrices are counted through.
  __forceinline__ Row row(int i) const {
    unsigned flat = top + i, height = extent.rows;
    return IS_BATCHED ? Row(extent, flat / height, flat % height) : Row(extent, 0, flat);
  }

  // Each branch has its own part of the tile. Rows past the end repeat the last, and are dropped.
  __forceinline__ int weight_row(int i) const {
    int columns = extent.columns;
    return min(left + i % COLUMNS, columns - 1) + i / COLUMNS * columns;
  }
};

// Every offset in `x` and in the weight's arrays fits 32 bits, which saves many instructions.
template <class T>
__forceinline__ const T& entry(const Matrix& matrix, int row, int column) {
  int offset = row * int(matrix.row_stride) + column * int(matrix.column_stride);
  return *reinterpret_cast<const T*>(matrix.data + offset);
}

// Wait for the other slices' blocks, and see what they have written to their shared memory.
__forceinline__ void sync_slices() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.x > 1) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
}

// Return a variable in shared memory as another slice's block has it.
template <class T>
__forceinline__ T& of_slice(T& own, int slice) {
  T* address = &own;
#if __CUDA_ARCH__ >= 900
  if (gridDim.x > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(slice));
#endif
  return *address;
}

// Start to copy 16 bytes, or to make zeros unless they `exist`.
__forceinline__ void copy_async(uint4& to, const char* from, bool exist) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   unsigned(__cvta_generic_to_shared(&to))),
               "l"(from), "r"(exist ? 16 : 0)
               : "memory");
}
