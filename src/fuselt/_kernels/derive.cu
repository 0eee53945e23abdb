// dz = the activation's gradient for dy, and the sums of dz's columns, in one pass.
//
// Block row y adds its rows in a fixed order and writes row y of `sums`, so the bits never vary.
// With several block rows, a second launch with the identity for an activation adds those up.
// Constants: SIGNS, that `saved` is a bit mask; SAVED, that there is one; WRITES, that dz is
// wanted.

#include "sweep.cuh"

constexpr int PARTS = GATED ? 2 : 1;

struct Arguments {
  Extent extent;  // of dy
  Matrix dy, saved, dz, sums;
  double slope, scale;
  i64 accumulate;
};

// The inputs make way in L2 for dz, which the two products read next.
struct Fetched {
  Request<Source, LANES, ALIGNED, Caching::LAST_USE> dy;
  Request<Result, LANES, ALIGNED, Caching::LAST_USE> z[PARTS];
  unsigned signs;
};

__forceinline__ void store_sums(const Arguments& p, Pack<Sum, LANES> sums, int part) {
  __shared__ Sum shared[LANES][THREADS];
  int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int stride = 1 << (31 - __clz(2 * blockDim.y - 1)) >> 1; stride > 0; stride /= 2) {
#pragma unroll
    for (int i = 0; i < LANES; ++i) shared[i][thread] = sums.at[i];
    __syncthreads();
    if (threadIdx.y < stride && threadIdx.y + stride < blockDim.y) {
#pragma unroll
      for (int i = 0; i < LANES; ++i) sums.at[i] += shared[i][thread + stride * blockDim.x];
    }
    __syncthreads();
  }
  if (threadIdx.y != 0) return;
#pragma unroll
  for (int i = 0; i < LANES; ++i) {
    i64 column = first_column() + i;
    if (column >= p.extent.columns) break;
    Total& total = p.sums.at<Total>(Row(p.extent, 0, blockIdx.y), part * p.extent.columns + column);
    auto value = sums.at[i] * Sum(p.scale);
    total = p.accumulate ? convert<Total>(widen(total) + value) : convert<Total>(value);
  }
}

KERNEL(Arguments p) {
  await_predecessor();
  i64 columns = p.extent.columns;
  Sum slope = Sum(p.slope);
  Pack<Sum, LANES> sums[PARTS] = {};
  sweep(
      p.extent, nullptr,
      [&](const Row& row, i64 column) {
        Fetched fetched;
        fetched.dy = {p.dy, row, column, columns};
        if constexpr (SIGNS) {
          fetched.signs = p.saved.at<unsigned char>(row, column / 8);
        } else if constexpr (SAVED) {
#pragma unroll
          for (int part = 0; part < PARTS; ++part)
            fetched.z[part] = {p.saved, row, part * columns + column, (part + 1) * columns};
        }
        return fetched;
      },
      [&](const Row& row, i64 column, Fetched& fetched) {
        auto dy = convert_all<Sum>(fetched.dy.open());
        Pack<Sum, LANES> z[PARTS] = {}, dz[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          if constexpr (SAVED && !SIGNS) z[part] = convert_all<Sum>(fetched.z[part].open());
#pragma unroll
        for (int i = 0; i < LANES; ++i) {
          if constexpr (SIGNS) z[0].at[i] = fetched.signs >> (column % 8) >> i & 1 ? 1 : 0;
          if constexpr (GATED) {
            dz[0].at[i] = gradient(z[0].at[i], dy.at[i] * z[PARTS - 1].at[i], slope);
            dz[PARTS - 1].at[i] = dy.at[i] * activate(z[0].at[i], slope);
          } else {
            dz[0].at[i] = gradient(z[0].at[i], dy.at[i], slope);
          }
        }
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
#pragma unroll
          for (int i = 0; i < LANES; ++i) sums[part].at[i] += dz[part].at[i];
          if constexpr (WRITES)
            write(p.dz, row, part * columns + column, (part + 1) * columns,
                  convert_all<Result>(dz[part]));
        }
      });
  if (p.sums.data == nullptr) return;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) store_sums(p, sums[part], part);
}
