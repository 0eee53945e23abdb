// Splitting float32 operands into PARTS bfloat16 parts for the tensor cores. Three parts add up to
// the value exactly, and two are what bf16x3 uses. float32_loop.cuh multiplies them.
//
// TMA loads the float32 tiles as usual, in either order. The consumers split `a` straight into the
// registers that wgmma reads. wgmma must read `b` from shared memory, so the producer warpgroup's
// spare warps split each stage of `b` into a second ring buffer there.

#include "layout.cuh"
#include "ring.cuh"

// bfloat16 has float32's exponent range, so the low parts of a value under 2^-110 would underflow.
// Scaling by 2^16 first makes the split exact for all of them, down to the smallest subnormal. The
// price is that huge values overflow. That shows as a non-finite sum, which is then computed again.
constexpr float PART_SCALE = 0x1p16f;

constexpr int SPLITTER_WARPS = 3;
constexpr int WGMMA_K = 16, WGMMA_STEPS = TILE_K / WGMMA_K;

using PartRing = RingBuffer<PART_STAGES, PART_STAGE_BYTES, PARTS_OFFSET, PART_BARRIERS_OFFSET>;

// Return the part of `b` that one wgmma reads, as an offset in a stage of the `PartRing`. It is
// unswizzled: each 8 rows are two 128-byte core matrices, one for each half of the wgmma's K.
__forceinline__ int part_offset(int part, int step) {
  return (part * WGMMA_STEPS + step) * TILE_N * WGMMA_K * sizeof(bf16);
}

__forceinline__ u64 part_descriptor(u32 stage_address, int part, int step) {
  constexpr u64 NEXT_HALF = 128 / 16, NEXT_ROWS = 256 / 16;
  u32 low = ((stage_address & 0x3FFFF) / 16 | NEXT_HALF << 16) + part_offset(part, step) / 16;
  return low | NEXT_ROWS << 32;
}

// Return the k that goes to `position` of a wgmma's 16. Any order gives the same sum if `a` and `b`
// agree on it, so it is the one in which `a` can be loaded without bank conflicts.
constexpr int k_at(int position) {
  return A_IS_K_MAJOR ? position / 8 * 8 + position % 2 * 4 + position % 8 / 2 : position;
}

// A float32 tile in one pipeline stage, under TMA's 128-byte swizzle.
template <bool IS_K_MAJOR>
struct Float32Tile {
  int start;

  __forceinline__ int offset(int row, int k) const {
    int line = IS_K_MAJOR ? row : k, place = IS_K_MAJOR ? k : row % TILE_K;
    int box = IS_K_MAJOR ? 0 : row / TILE_K * BOX_BYTES;
    return start + box + line * SWIZZLE_BYTES + (place * 4 ^ line % 8 * 16);
  }

  __forceinline__ float at(int row, int k) const {
    return *reinterpret_cast<const float*>(shared_memory + offset(row, k));
  }

  // Load four elements of a row, from a `k` that is a multiple of 4.
  __forceinline__ Vector<float, 4> four_at(int row, int k) const {
    if constexpr (IS_K_MAJOR) {
      float4 values = *reinterpret_cast<const float4*>(shared_memory + offset(row, k));
      return {values.x, values.y, values.z, values.w};
    } else {
      return {at(row, k), at(row, k + 1), at(row, k + 2), at(row, k + 3)};
    }
  }
};

// Each part's registers for one wgmma: a lane's fragment of `a`, or half of a row of `b`.
struct Parts {
  Vector<u32, 4> of[PARTS];

  // Split two values into word `i` of every part.
  __forceinline__ void set(int i, float first, float second) {
    first *= PART_SCALE, second *= PART_SCALE;
#pragma unroll
    for (auto& part : of) {
      u32 pair = part.at[i] = narrow_pair<bf16>(first, second);
      first -= __uint_as_float(pair << 16), second -= __uint_as_float(pair & 0xFFFF0000);
    }
  }
};

// Split the warp's 16 rows of `a`, from row `top`, for the stage's wgmma number `step`.
__forceinline__ Parts split_a(Float32Tile<A_IS_K_MAJOR> a, int top, int step) {
  Parts parts;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int k = step * WGMMA_K + 8 * half;
    float values[2][2];  // indexed by the place in a pair, and then by the upper or lower row
    if constexpr (A_IS_K_MAJOR) {
      // ldmatrix takes each float32 for two 16-bit elements, which gives the order of `k_at`.
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=f"(values[0][0]), "=f"(values[0][1]), "=f"(values[1][0]), "=f"(values[1][1])
                   : "r"(shared_address(a.offset(top + lane() % 16, k + lane() / 16 * 4)))
                   : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i / 2][i % 2] = a.at(top + lane() / 4 + i % 2 * 8, k + lane() % 4 * 2 + i / 2);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) parts.set(2 * half + row, values[0][row], values[1][row]);
  }
  return parts;
}

// Split one row of `b` for the stage's wgmma number `step`, into the stage of parts at offset `to`.
__forceinline__ void split_b(Float32Tile<B_IS_K_MAJOR> b, int row, int step, int to) {
  Vector<float, 4> loaded[WGMMA_K / 4];
#pragma unroll
  for (int i = 0; i < WGMMA_K / 4; ++i) loaded[i] = b.four_at(row, step * WGMMA_K + 4 * i);
  auto value = [&](int position) { return loaded[k_at(position) / 4].at[k_at(position) % 4]; };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Parts parts;
#pragma unroll
    for (int i = 0; i < 4; ++i) parts.set(i, value(8 * half + 2 * i), value(8 * half + 2 * i + 1));
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      int offset = part_offset(part, step) + row / 8 * 256 + half * 128 + row % 8 * 16;
      *reinterpret_cast<uint4*>(shared_memory + to + offset) = bit_cast<uint4>(parts.of[part]);
    }
  }
}

// The loop of splitter warp number `splitter`, over all the stages that its block loads. It never
// releases a float32 stage, because the consumers do so only after they have used its parts.
__forceinline__ void split_stages(int splitter, i64 steps) {
  constexpr int UNITS = TILE_N / 32 * WGMMA_STEPS;  // a unit is 32 rows for one wgmma
  Ring ring(0);
  PartRing parts(0);
#pragma unroll 1
  for (; steps > 0; --steps, ring.advance(), parts.advance()) {
    ring.wait_until_full();
    parts.wait_until_empty();
#pragma unroll 1
    for (u32 unit = splitter; unit < UNITS; unit += SPLITTER_WARPS)
      split_b({ring.stage_offset() + A_BYTES}, unit / WGMMA_STEPS * 32 + lane(), unit % WGMMA_STEPS,
              parts.stage_offset());
    fence_for_tma();
    __syncwarp();
    parts.mark_full();
  }
}
