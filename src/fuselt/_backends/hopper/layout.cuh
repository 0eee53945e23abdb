// The sizes that follow from a tile, and where everything is in shared memory. tiles.py has the
// same sum of bytes.
//
// A slab is 64 rows of an operand by one stage's terms, which is what one wgmma takes of `a`.
// A patch is the part of the result that one warp takes through the epilogue at a time.

using u32 = unsigned;

constexpr int CONSUMER_WARPS = 8;
constexpr int SWIZZLE_BYTES = 128, TILE_K = SWIZZLE_BYTES / sizeof(Source);
constexpr int SLAB = 64, SLAB_BYTES = SLAB * SWIZZLE_BYTES;
constexpr int SLABS = TILE_M / SLAB / (PINGPONG ? 1 : 2);  // for each warpgroup
constexpr int RESULT_N = TILE_N / BRANCHES;                // a tile's columns in the result
constexpr int A_BYTES = TILE_M * SWIZZLE_BYTES, B_BYTES = TILE_N * SWIZZLE_BYTES;
constexpr int STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int PATCH_ROWS = 16, PATCH_ROW_BYTES = PATCH_COLUMNS * sizeof(Result);
constexpr int PATCH_BYTES = PATCH_ROWS * PATCH_ROW_BYTES;

using Accumulators = Accumulator[SLABS][TILE_N / 2];

// The three warpgroups start with 168 registers a thread, and share them out anew.
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;

constexpr int PATCHES_OFFSET = STAGES * STAGE_BYTES;
constexpr int BARRIERS_OFFSET = PATCHES_OFFSET + CONSUMER_WARPS * PATCH_BUFFERS * PATCH_BYTES;

extern __shared__ __align__(1024) char shared_memory[];

__forceinline__ u32 shared_address(int offset) {
  return u32(__cvta_generic_to_shared(shared_memory)) + offset;
}

__forceinline__ int lane() { return threadIdx.x % 32; }

// True in one lane of the warp, always the same one.
__forceinline__ bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

__forceinline__ int cluster_size() { return __clusterSizeInBlocks(); }
__forceinline__ int cluster_rank() { return __clusterRelativeBlockRank(); }
