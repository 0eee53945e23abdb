// Find the largest magnitude, and divide by the scale that maps it to LIMIT.
//
// PER_ROW does both in one launch, a row of threads to each row. Per tensor it takes two: one that
// MEASURES and leaves each block's maximum in `maxima`, and one that reduces those and divides.
// Magnitudes are compared as bit patterns, which lets NaN win.

struct Arguments {
  Extent extent;  // of `out`, whose margin becomes zero
  Matrix source, out, scale;
  i64 source_columns;
  unsigned* maxima;
  i64 maxima_count;
};

// Return the largest `value` of `warps` consecutive warps.
__forceinline__ unsigned largest_of(unsigned value, int warps) {
  __shared__ unsigned shared[THREADS / 32];
  for (int offset = 16; offset > 0; offset /= 2)
    value = max(value, __shfl_xor_sync(~0u, value, offset));
  if (warps == 1) return value;
  int warp = (threadIdx.y * blockDim.x + threadIdx.x) / 32;
  __syncthreads();
  shared[warp] = value;
  __syncthreads();
  for (int i = 0; i < warps; ++i) value = max(value, shared[warp / warps * warps + i]);
  return value;
}

// Call `use` on this thread's packs of a row, with DEPTH of them in flight.
template <class Use>
__forceinline__ void along_row(const Arguments& p, const Row& row, Use use) {
  if (row.index >= p.extent.rows) return;
  i64 step = i64(gridDim.x) * blockDim.x * LANES;
  for (i64 column = (blockIdx.x * i64(blockDim.x) + threadIdx.x) * LANES; column < p.extent.columns;
       column += DEPTH * step) {
    Request<Source, LANES> requests[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      if (column + i * step < p.extent.columns)
        requests[i] = {p.source, row, column + i * step, p.source_columns};
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      if (column + i * step < p.extent.columns)
        use(column + i * step, convert_all<float>(requests[i].open()));
  }
}

__forceinline__ unsigned measure(const Arguments& p, const Row& row) {
  unsigned largest = 0;
  along_row(p, row, [&](i64, Pack<float, LANES> values) {
#pragma unroll
    for (int i = 0; i < LANES; ++i)
      largest = max(largest, __float_as_uint(values.at[i]) & 0x7fffffff);
  });
  return largest;
}

__forceinline__ float scale_for(unsigned largest) {
  constexpr float SMALLEST_NORMAL = 1.17549435e-38f;
  float scale = __uint_as_float(largest) / LIMIT;
  return largest == 0 ? 1 : scale < SMALLEST_NORMAL ? SMALLEST_NORMAL : scale;
}

__forceinline__ void divide_row(const Arguments& p, const Row& row, float scale) {
  float reciprocal = 1 / scale;
  along_row(p, row, [&](i64 column, Pack<float, LANES> values) {
#pragma unroll
    for (int i = 0; i < LANES; ++i) {
      // One correction gives the rounded quotient, at a third of a division's cost.
      float estimate = values.at[i] * reciprocal;
      float quotient = fmaf(fmaf(-estimate, scale, values.at[i]), reciprocal, estimate);
      values.at[i] = is_float8<Result> ? quotient : float(__float2int_rn(quotient));
    }
    write(p.out, row, column, p.extent.columns, convert_all<Result>(values));
  });
}

KERNEL(Arguments p) {
  await_predecessor();
  int thread = threadIdx.y * blockDim.x + threadIdx.x;
  unsigned largest = 0;
  float scale = 1;
  if constexpr (!PER_ROW && !MEASURES) {
    for (int i = thread; i < p.maxima_count; i += THREADS) largest = max(largest, p.maxima[i]);
    scale = scale_for(largest_of(largest, THREADS / 32));
    if (thread + blockIdx.x + blockIdx.y + blockIdx.z == 0)
      *reinterpret_cast<float*>(p.scale.data) = scale;
  }
  for (i64 batch = blockIdx.z; batch < p.extent.batches; batch += gridDim.z) {
    for (i64 top = blockIdx.y * i64(blockDim.y); top < p.extent.rows;
         top += gridDim.y * i64(blockDim.y)) {
      Row row(p.extent, batch, top + threadIdx.y);
      if constexpr (PER_ROW) {
        scale = scale_for(largest_of(measure(p, row), blockDim.x / 32));
        if (threadIdx.x == 0 && row.index < p.extent.rows) p.scale.at<float>(row, 0) = scale;
      }
      if constexpr (MEASURES) largest = max(largest, measure(p, row));
      else divide_row(p, row, scale);
    }
  }
  if constexpr (MEASURES) {
    largest = largest_of(largest, THREADS / 32);
    if (thread == 0)
      p.maxima[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = largest;
  }
}
