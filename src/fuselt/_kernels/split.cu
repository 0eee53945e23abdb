// Write a float32 matrix as bfloat16 parts, value = high + low, for three products.
//
// `cross` is `high` with zero in place of infinity and NaN. It is the factor of the other
// operand's `low`, whose sign and zeros would otherwise turn an infinite result into NaN.

#include "sweep.cuh"

struct Arguments {
  Extent extent;  // with the margin, which becomes zero
  Matrix source, high, cross, low;
  i64 source_rows, source_columns;
};

KERNEL(Arguments p) {
  await_predecessor();
  auto in_source = [&](const Row& row, i64 column) {
    return row.index < p.source_rows && column < p.source_columns;
  };
  sweep(
      p.extent, nullptr,
      [&](const Row& row, i64 column) {
        Request<float, LANES> request;
        if (in_source(row, column)) request = {p.source, row, column, p.source_columns};
        return request;
      },
      [&](const Row& row, i64 column, Request<float, LANES>& request) {
        Pack<float, LANES> values = {}, high, cross, low;
        if (in_source(row, column)) values = request.open();
#pragma unroll
        for (int i = 0; i < LANES; ++i) {
          constexpr float LARGEST = 3.38953139e38f;  // of bfloat16; rounding must not pass it
          float value = values.at[i];
          bool finite = isfinite(value);
          cross.at[i] = finite ? widen(convert<bf16>(fminf(fmaxf(value, -LARGEST), LARGEST))) : 0;
          high.at[i] = finite ? cross.at[i] : value;
          low.at[i] = finite ? value - cross.at[i] : 0;
        }
        write(p.high, row, column, p.extent.columns, convert_all<bf16>(high));
        write(p.cross, row, column, p.extent.columns, convert_all<bf16>(cross));
        write(p.low, row, column, p.extent.columns, convert_all<bf16>(low));
      });
}
