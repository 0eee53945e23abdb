// The layouts in which pack_v.cu stores a chain's `v`, so that each load of a warp is contiguous.
// `v` has one row for each column of the first product, and is padded with zeros to V_WIDTH
// columns. `Second` is the type in which the second product multiplies, and `Total` that of its
// sums.

#include "fragments.cuh"

// For FMAs, a vector has consecutive columns of one row. The vectors of 8 rows are adjacent.
constexpr int V_VECTOR = V_WIDTH * sizeof(Total) < 16 ? V_WIDTH : 16 / sizeof(Total);

struct alignas(V_VECTOR * sizeof(Total)) FmaVector {
  Total at[V_VECTOR];
};

__forceinline__ u32 fma_vector_index(u32 row, int column) {
  return (row / 8 * (V_WIDTH / V_VECTOR) + column / V_VECTOR) * 8 + row % 8;
}

// For tensor cores, a block is 16 rows by 8 columns. Lane 4 * g + t holds rows 2 * t, 2 * t + 1,
// 2 * t + 8 and 2 * t + 9 of its column g. Each part of a float32 has a block of its own.
struct alignas(sizeof(Second) == 8 ? 16 : 8) MmaVector {
  Choose<sizeof(Second) == 8, Vector<double, 4>, Vector<u32, 2>> values;
};

__forceinline__ u32 mma_vector_index(u32 first_row, int first_column, int part, int lane) {
  u32 block = first_row / 16 * (V_WIDTH / 8) + first_column / 8;
  return (block * part_count<Second> + part) * 32 + lane;
}
