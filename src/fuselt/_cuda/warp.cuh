// Lane and warp indices for one-dimensional blocks, and exchanges between lanes.

__forceinline__ int lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the index is uniform across the warp.
__forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Return true in exactly one lane of the warp, always the same one. Needs compute capability 9.0.
__forceinline__ bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Transpose within each quad of lanes, so that word j of lane t becomes word t of lane j.
__forceinline__ void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      bool is_upper = lane() & bit;
      u32 other = __shfl_xor_sync(~0u, is_upper ? words[j] : words[j + bit], bit);
      words[j] = is_upper ? other : words[j];
      words[j + bit] = is_upper ? words[j + bit] : other;
    }
}
