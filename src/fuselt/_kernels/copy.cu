// Copy and convert a matrix. Where `out` is larger than the source, the margin becomes zero.

#include "sweep.cuh"

struct Arguments {
  Extent extent;
  Matrix out, source;
  i64 source_rows, source_columns;
};

KERNEL(Arguments p) {
  await_predecessor();
  auto in_source = [&](const Row& row, i64 column) {
    return row.index < p.source_rows && column < p.source_columns;
  };
  sweep(
      p.extent, &p.out,
      [&](const Row& row, i64 column) {
        Request<Source, LANES> request;
        if (in_source(row, column)) request = {p.source, row, column, p.source_columns};
        return request;
      },
      [&](const Row& row, i64 column, Request<Source, LANES>& request) {
        Pack<Result, LANES> values = {};
        if (in_source(row, column)) values = convert_all<Result>(request.open());
        write(p.out, row, column, p.extent.columns, values);
      });
}
