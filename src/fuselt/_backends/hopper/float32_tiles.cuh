// Reading and splitting the float32 tiles that TMA has loaded, in either order.
//
// The consumers split `a` straight into the registers that wgmma reads. wgmma must read `b` from
// shared memory. With IS_PRESPLIT, TMA loads the parts that presplit.cu has made. Otherwise a
// fourth warpgroup, the splitter, splits each stage of `b` into a second ring buffer. That saves a
// launch and a trip through global memory, but it repeats the work for every row of tiles.

#include "float32_parts.cuh"
#include "layout.cuh"
#include "ring.cuh"

constexpr int SPLITTER_WARPS = 4;

using PartRing = RingBuffer<PART_STAGES, PART_STAGE_BYTES, PARTS_OFFSET, PART_BARRIERS_OFFSET>;

// A float32 tile at offset `start` in shared memory, under TMA's 128-byte swizzle.
template <bool IS_K_MAJOR>
struct Float32Tile {
  int start;

  __forceinline__ int offset(int row, int k) const {
    int line = IS_K_MAJOR ? row : k, place = IS_K_MAJOR ? k : row % STAGE_K;
    int box = IS_K_MAJOR ? 0 : row / STAGE_K * BOX_BYTES;
    return start + (box + line * SWIZZLE_BYTES + (place * 4 ^ line % 8 * 16));
  }

  __forceinline__ float at(int row, int k) const {
    return *reinterpret_cast<const float*>(shared_memory + offset(row, k));
  }

  // `k` must be a multiple of 8.
  __forceinline__ Eight eight_at(int row, int k) const {
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; i += IS_K_MAJOR ? 4 : 1)
      if constexpr (IS_K_MAJOR) {
        float4 four = *reinterpret_cast<const float4*>(shared_memory + offset(row, k + i));
        memcpy(values.at + i, &four, sizeof(four));
      } else {
        values.at[i] = at(row, k + i);
      }
    return values;
  }
};

// The parts of a presplit `b` at offset `start` in shared memory, read as float32.
struct PresplitTile {
  int start;

  __forceinline__ Eight eight_at(int row, int k) const {
    Parts parts;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const char* words = shared_memory + start + part_offset(row, k, part);
      parts.of[part] = bit_cast<Vector<u32, 4>>(uint4(*reinterpret_cast<const uint4*>(words)));
    }
    return parts.joined();
  }
};

using TileA = Float32Tile<A_IS_K_MAJOR>;
using TileB = Choose<IS_PRESPLIT, PresplitTile, Float32Tile<B_IS_K_MAJOR>>;

// Split the warp's 16 rows of `a`, from row `top`, for the stage's wgmma number `step`.
__forceinline__ Parts split_a(TileA a, int top, int step) {
  Parts parts;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int k = step * WGMMA_K + 8 * half;
    float values[2][2];  // indexed by the place in a pair, and then by the upper or lower row
    if constexpr (A_IS_K_MAJOR) {
      // ldmatrix takes each float32 for two 16-bit elements, which gives the order of `k_at`.
      int offset = a.offset(top + lane() % 16, lane() / 16 * 4) ^ k * 4;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=f"(values[0][0]), "=f"(values[0][1]), "=f"(values[1][0]), "=f"(values[1][1])
                   : "r"(shared_address(offset))
                   : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        int offset = a.offset(top + lane() / 4 + i % 2 * 8, lane() % 4 * 2 + i / 2);
        values[i / 2][i % 2] =
            *reinterpret_cast<float*>(shared_memory + offset + k * SWIZZLE_BYTES);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      parts.set<false>(2 * half + row, values[0][row], values[1][row]);
  }
  return parts;
}

// The splitter's loop, over all the stages that its block loads. Each warp takes 8 of a stage's K.
// It never releases a float32 stage, because the consumers do so only after using its parts.
__forceinline__ void split_stages(i64 steps) {
  int k = warp_index() % SPLITTER_WARPS * 8;
  Ring ring(0);
  PartRing part_ring(0);
#pragma unroll 1
  for (; steps > 0; --steps, ring.advance(), part_ring.advance()) {
    ring.wait_until_full();
    Eight values[TILE_N / 32];
#pragma unroll
    for (int i = 0; i < TILE_N / 32; ++i) {
      Float32Tile<B_IS_K_MAJOR> rows{ring.stage_offset() + A_BYTES + i * 32 * SWIZZLE_BYTES};
      values[i] = rows.eight_at(lane(), k);
    }
    part_ring.wait_until_empty();
#pragma unroll
    for (int i = 0; i < TILE_N / 32; ++i)
      Parts::of_b(values[i]).store(
          shared_memory + part_ring.stage_offset() + part_offset(32 * i, 0, 0), lane(), k);
    fence_for_tma();
    __syncwarp();
    part_ring.mark_full();
  }
}
