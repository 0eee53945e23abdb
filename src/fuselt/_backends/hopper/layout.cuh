// The sizes that follow from the tile shape, and the layout of shared memory: the pipeline stages,
// then any bfloat16 parts of `b`, then the epilogue's staging buffers, then the mbarriers. tiles.py
// computes the same total size, and the two must agree.
//
// - A slab is 64 rows of an operand by one stage's TILE_K elements of K. 64 is the M of one wgmma.
// - A patch is the PATCH_ROWS x PATCH_COLUMNS piece of the output that one warp takes through the
//   epilogue at a time.
// - A branch is one of the two halves of N that a gated activation combines. BRANCHES is 2 for a
//   gated activation and 1 otherwise.
// - PARTS is the number of bfloat16 parts that each float32 is split into (see float32_parts.cuh).
//   It is 1 if the tensor cores read the operands as they are.

#include "tma.cuh"
#include "warp.cuh"
#include "warpgroup.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr int TILE_K = SWIZZLE_BYTES / sizeof(Source);
constexpr int SLABS = TILE_M / SLAB / (PINGPONG ? 1 : 2);  // slabs of `a` per consumer warpgroup
constexpr int RESULT_N = TILE_N / BRANCHES;                // output columns per tile
constexpr bool HAS_PARTS = PARTS > 1, HAS_SPLITTER = HAS_PARTS && !IS_PRESPLIT;
constexpr int B_PARTS_BYTES = TILE_N * PARTS * SWIZZLE_BYTES / 2;
constexpr int A_BYTES = TILE_M * SWIZZLE_BYTES;
constexpr int B_BYTES = IS_PRESPLIT ? B_PARTS_BYTES : TILE_N * SWIZZLE_BYTES;
constexpr int STAGE_BYTES = A_BYTES + B_BYTES;
// An MN-major operand is loaded in square boxes, whose rows of 128 bytes run along M or N.
constexpr int BOX_BYTES = TILE_K * SWIZZLE_BYTES;
constexpr int PART_STAGE_BYTES = HAS_SPLITTER * B_PARTS_BYTES;
constexpr int PATCH_ROWS = 16, PATCH_ROW_BYTES = PATCH_COLUMNS * sizeof(Result);
constexpr int PATCH_BYTES = PATCH_ROWS * PATCH_ROW_BYTES;

using Accumulators = Accumulator[SLABS][TILE_N / 2];

// The warpgroups start with equal shares of the registers, which `setmaxnreg` then redistributes.
constexpr int PRODUCER_REGISTERS = 24, SPLITTER_REGISTERS = 72;
constexpr int CONSUMER_REGISTERS = HAS_SPLITTER ? 208 : 240;

constexpr int PARTS_OFFSET = STAGES * STAGE_BYTES;
constexpr int PATCHES_OFFSET = PARTS_OFFSET + PART_STAGES * PART_STAGE_BYTES;
constexpr int BARRIERS_OFFSET = PATCHES_OFFSET + CONSUMER_WARPS * PATCH_BUFFERS * PATCH_BYTES;
constexpr int PART_BARRIERS_OFFSET = BARRIERS_OFFSET + 2 * STAGES * sizeof(u64);

__forceinline__ int cluster_size() { return __clusterSizeInBlocks(); }
__forceinline__ int cluster_rank() { return __clusterRelativeBlockRank(); }
