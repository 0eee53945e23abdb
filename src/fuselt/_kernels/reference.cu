// The plain product: any types, any strides, one thread to each element of the result.

#include "epilogue.cuh"

constexpr int TILE = 16, PARTS = GATED ? 2 : 1;

struct Arguments {
  Epilogue epilogue;
  Matrix a, b;  // both with the summed axis as their columns
  i64 depth;
};

KERNEL(Arguments p) {
  await_predecessor();
  __shared__ Product left[TILE][TILE + 1], right[PARTS][TILE][TILE + 1];
  const Extent& extent = p.epilogue.extent;
  int x = threadIdx.x, y = threadIdx.y;
  i64 first_column = blockIdx.x * i64(TILE);

  for (i64 batch = blockIdx.z; batch < extent.batches; batch += gridDim.z) {
    for (i64 top = blockIdx.y * i64(TILE); top < extent.rows; top += gridDim.y * i64(TILE)) {
      Row row(extent, batch, top + y);
      Pack<Product, 1> sums[PARTS] = {};
      for (i64 start = 0; start < p.depth; start += TILE) {
        bool in_depth = start + x < p.depth;
        left[y][x] = in_depth && row.index < extent.rows
                         ? convert<Product>(p.a.at<AType>(row, start + x))
                         : Product{};
        for (int part = 0; part < PARTS; ++part) {
          Row source = row.moved_to(part * extent.columns + first_column + y);
          bool inside = in_depth && first_column + y < extent.columns;
          right[part][y][x] =
              inside ? convert<Product>(p.b.at<BType>(source, start + x)) : Product{};
        }
        __syncthreads();
        for (int part = 0; part < PARTS; ++part) {
          Product tile_sum = {};  // summed apart, which loses less than one long chain
          for (int k = 0; k < TILE; ++k) tile_sum = tile_sum + left[y][k] * right[part][x][k];
          sums[part].at[0] = sums[part].at[0] + tile_sum;
        }
        __syncthreads();
      }
      if (row.index < extent.rows && first_column + x < extent.columns)
        p.epilogue.finish(row, first_column + x, sums[0], sums[PARTS - 1]);
    }
  }
}
