// Copy a chain's `v` to one of the layouts of packed_v.cuh, with zeros for all that lies outside
// it. Each thread makes one lane's vector. `p.extent` has the shape of `v`, and `p.rows` is the
// number of rows after padding.
//
// Upper-case names and types that no header declares are set at compile time by chain.py.

#include "matrix.cuh"
#include "packed_v.cuh"

template <class T>
__forceinline__ void pack(const Arguments& p, i64 batch, i64 number) {
  auto at = [&](i64 row, int column) {
    bool exists = row < p.extent.rows && column < p.extent.columns;
    return exists ? convert<T>(element<VSource>(p.v, Row(p.extent, batch, row), column)) : T{};
  };
  auto start_of = [&](i64 row) { return row_start(p.packed_v, Row(p.extent, batch, row)); };
  if constexpr (!IS_FOR_MMA) {
    constexpr int ACROSS = V_WIDTH / V_VECTOR;
    i64 top = number / (8 * ACROSS) * 8;
    int row = number % 8, column = number / 8 % ACROSS * V_VECTOR;
    if (top >= p.rows) return;
    FmaVector vector;
#pragma unroll
    for (int e = 0; e < V_VECTOR; ++e) vector.at[e] = convert<Total>(at(top + row, column + e));
    reinterpret_cast<FmaVector*>(start_of(top))[fma_vector_index(row, column)] = vector;
  } else {
    constexpr int ACROSS = (V_WIDTH + 7) / 8;
    i64 top = number / (32 * ACROSS) * 16;
    int lane = number % 32, left = number / 32 % ACROSS * 8;
    if (top >= p.rows) return;
    Vector<T, 4> values;
#pragma unroll
    for (int e = 0; e < 4; ++e)
      values.at[e] = at(top + e / 2 * 8 + lane % 4 * 2 + e % 2, left + lane / 4);
    auto vectors = reinterpret_cast<MmaVector*>(start_of(top));
    if constexpr (same<T, double>) {
      vectors[mma_vector_index(0, left, 0, lane)] = {values};
    } else {
      auto early = pair_in_parts(values.at[0], values.at[1]);
      auto late = pair_in_parts(values.at[2], values.at[3]);
#pragma unroll
      for (int part = 0; part < part_count<T>; ++part)
        vectors[mma_vector_index(0, left, part, lane)] = {{early.at[part], late.at[part]}};
    }
  }
}

KERNEL(Arguments p) {
  wait_for_previous_kernel();
  for (i64 batch = blockIdx.y; batch < p.extent.batches; batch += gridDim.y)
    pack<Second>(p, batch, blockIdx.x * i64(THREADS) + threadIdx.x);
}
