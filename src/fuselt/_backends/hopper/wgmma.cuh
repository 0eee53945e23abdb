// The wgmma instructions for one pipeline stage.

#include "layout.cuh"

// Issue and commit the product of the stage's tiles, which are at the shared addresses `a` and `b`.
// The product is added to the accumulators if `accumulates` is set, and otherwise overwrites them.
template <class Sums>
__forceinline__ void start_stage_product(Sums& sums, u32 a, u32 b, bool accumulates) {
  fence_for_products();
#pragma unroll
  for (int i = 0; i < INSTRUCTIONS_PER_SLAB; ++i)
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      wgmma(sums[slab], descriptor<A_IS_K_MAJOR>(a, i) + slab * SLAB_BYTES / 16,
            descriptor<B_IS_K_MAJOR>(b, i), accumulates || i > 0);
  commit_products();
}
