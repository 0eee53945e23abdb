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
  Product weights[TERMS][LANES];
#pragma unroll
  for (int i = 0; i < LANES; ++i) {
    Row source(extent, 0, min(first_column() + i, extent.columns - 1));
#pragma unroll
    for (int k = 0; k < TERMS; ++k) weights[k][i] = widen(p.b.at<Source>(source, k));
  }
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
