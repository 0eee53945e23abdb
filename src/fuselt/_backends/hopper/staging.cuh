// A patch's way out of the registers: through a warp's own buffers in shared memory.
//
// wgmma leaves lane 4 * g + t a fragment of the patch. Its elements 4 * j to 4 * j + 3 are columns
// 8 * j + 2 * t and the next of row g, then the same two of row g + 8.

#include "tma.cuh"

constexpr int FRAGMENT = PATCH_ROWS * PATCH_COLUMNS / 32;
template <class T>
using Fragment = Vector<T, FRAGMENT>;

// Return where a byte of a patch is in its buffer. TMA's swizzle spreads a column over the banks.
__forceinline__ int swizzled(int row, int byte) {
  int chunk_mask = row * PATCH_ROW_BYTES / 128 % (PATCH_ROW_BYTES / 16);
  return row * PATCH_ROW_BYTES + (byte ^ 16 * chunk_mask);
}

class Staging {
  int first, turn = 0;

 public:
  __forceinline__ explicit Staging(int warp)
      : first(PATCHES_OFFSET + warp * PATCH_BUFFERS * PATCH_BYTES) {}

  // Write a patch to the next buffer, once TMA has read that. Return its offset in shared memory.
  __forceinline__ int put(const Fragment<Result>& values) {
    int buffer = first + turn * PATCH_BYTES;
    turn = (turn + 1) % PATCH_BUFFERS;
    if constexpr (STORES_BY_TMA) wait_for_stores<PATCH_BUFFERS - 1>();
    __syncwarp();
    auto words = bit_cast<Vector<uint4, sizeof(values) / 16>>(values);
#pragma unroll
    for (int i = 0; i < sizeof(values) / 16; ++i) {
      uint4 word = words.at[i];
      if constexpr (is_half<Result>) {
        u32 row = shared_address(buffer + swizzled(lane() % 16, 32 * i + lane() / 16 * 16));
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                     "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
                     : "memory");
      } else {
        char* pair = shared_memory + buffer + swizzled(lane() / 4, 32 * i + lane() % 4 * 8);
        *reinterpret_cast<uint2*>(pair) = {word.x, word.y};
        *reinterpret_cast<uint2*>(pair + 8 * PATCH_ROW_BYTES) = {word.z, word.w};
      }
    }
    if constexpr (STORES_BY_TMA) fence_for_tma();
    __syncwarp();
    return buffer;
  }

  // A block must not leave while TMA is reading its memory.
  __forceinline__ void drain() const {
    if constexpr (STORES_BY_TMA) wait_for_stores<0>();
  }
};
