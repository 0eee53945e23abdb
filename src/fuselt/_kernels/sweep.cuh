// The traversal of the one-pass kernels: a thread takes one pack of LANES columns from each of
// DEPTH rows at a time. x runs along a row, y down the rows and z through the batch.

__forceinline__ i64 first_column() { return (blockIdx.x * i64(blockDim.x) + threadIdx.x) * LANES; }

// Call `use(row, column, fetch(row, column))` for every pack, with DEPTH fetches in flight.
// With a `lead` matrix, each row's packs are moved left so that they are aligned in that matrix.
template <class Fetch, class Use>
__forceinline__ void sweep(const Extent& extent, const Matrix* lead, Fetch fetch, Use use) {
  auto column_in = [&](const Row& row) {
    if (ALIGNED || lead == nullptr || lead->column_stride != sizeof(Result)) return first_column();
    return first_column() - i64(u64(lead->start_of(row)) % 16 / sizeof(Result));
  };
  i64 block_rows = i64(blockDim.y) * DEPTH;
  for (i64 batch = blockIdx.z; batch < extent.batches; batch += gridDim.z) {
    for (i64 top = blockIdx.y * block_rows + threadIdx.y; top < extent.rows;
         top += gridDim.y * block_rows) {
      Row first(extent, batch, top);
      decltype(fetch(first, 0)) fetched[DEPTH];
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        Row row = first.moved_to(top + i * blockDim.y);
        if (row.index < extent.rows && column_in(row) < extent.columns)
          fetched[i] = fetch(row, column_in(row));
      }
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        Row row = first.moved_to(top + i * blockDim.y);
        if (row.index < extent.rows && column_in(row) < extent.columns)
          use(row, column_in(row), fetched[i]);
      }
    }
  }
}
