// How quantized_gemv.cu shares out its work. quantized_tiling.py has the same sums.
//
// A block multiplies ROWS rows of `x` by TILE_N rows of the weight, over one slice of K. It goes
// through that a chunk at a time. A chunk is STEPS steps, which the warps share out. In a step,
// four lanes load LOAD_BYTES each from one row. A unit is the 16 bytes of `Term` that two mma
// instructions take from a lane.

#include "matrix.cuh"

constexpr bool IS_INT4 = same<Code, int4_pair>;
constexpr int PER_BYTE = IS_INT4 ? 2 : 1, LANE_TERMS = LOAD_BYTES * PER_BYTE;
constexpr int UNIT_TERMS = 16 / sizeof(Term), UNITS = LANE_TERMS / UNIT_TERMS;
constexpr int WARPS_K = THREADS / 32 / WARPS_N, STEPS = WARPS_K * UNROLL;
constexpr int STEP = 4 * LANE_TERMS, CHUNK = STEPS * STEP;
constexpr int TILE_N = 32 * WARPS_N, COLUMNS = TILE_N / BRANCHES;  // the latter in the result

using Unit = Vector<Term, UNIT_TERMS>;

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
__forceinline__ const T& of_slice(const T& own, int slice) {
  const T* address = &own;
#if __CUDA_ARCH__ >= 900
  if (gridDim.x > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(slice));
#endif
  return *address;
}
