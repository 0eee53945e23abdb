// A product of at most TERMS terms, few enough that each thread keeps its weights in registers.

#include "epilogue.cuh"
#include "sweep.cuh"

struct Arguments {
  Epilogue epilogue;
  Matrix a, b;  // both with the summed axis as their columns
};

KERNEL(Arguments p) {
  await_predecessor();
  const Extent& extent = p.epilogue.extent;
  // Through shared memory, since a thread's own weights are too far apart to load well.
  __shared__ Source shared[TERMS][WIDEST_BLOCK * LANES];
  int width = blockDim.x * LANES, threads = blockDim.x * blockDim.y;
  for (int item = threadIdx.y * blockDim.x + threadIdx.x; item < width * TERMS; item += threads) {
    Row source(extent, 0, min(blockIdx.x * i64(width) + item / TERMS, extent.columns - 1));
    shared[item % TERMS][item / TERMS] = p.b.at<Source>(source, item % TERMS);
  }
  __syncthreads();
  Product weights[TERMS][LANES];
#pragma unroll
  for (int k = 0; k < TERMS; ++k)
#pragma unroll
    for (int i = 0; i < LANES; ++i) weights[k][i] = widen(shared[k][threadIdx.x * LANES + i]);
  sweep(
      extent, nullptr,
      [&](const Row& row, i64) {
        Pack<Source, TERMS> terms;
#pragma unroll
        for (int k = 0; k < TERMS; ++k) terms.at[k] = p.a.at<Source>(row, k);
        return terms;
      },
      [&](const Row& row, i64 column, const Pack<Source, TERMS>& terms) {
        Pack<Product, LANES> sums = {};
#pragma unroll
        for (int k = 0; k < TERMS; ++k)
#pragma unroll
          for (int i = 0; i < LANES; ++i) sums.at[i] += widen(terms.at[k]) * weights[k][i];
        p.epilogue.finish(row, column, sums, sums);
      });
}
