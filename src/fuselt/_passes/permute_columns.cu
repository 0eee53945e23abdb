// Column j of `out` becomes column `order[j]` of `source`; or if it SCATTERS, the other way round.

#include "elementwise.cuh"

KERNEL(Arguments p) {
  wait_for_previous_kernel();
  if (first_column() >= p.extent.columns) return;
  i64 other = element<int>(p.order, Row(p.extent, 0, 0), first_column());
  for_each_vector(
      p.extent, nullptr,
      [&](const Row& row, i64 column) {
        return element<Result>(p.source, row, SCATTERS ? column : other);
      },
      [&](const Row& row, i64 column, Result value) {
        element<Result>(p.out, row, SCATTERS ? other : column) = value;
      });
}
