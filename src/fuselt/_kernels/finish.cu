// The finish pass: whatever part of the epilogue the library did not do. It may run in place.

#include "epilogue.cuh"
#include "sweep.cuh"

struct Arguments {
  Epilogue epilogue;
  Matrix product;  // absent when the sum has no terms
};

struct Halves {
  Request<Source, LANES> first, second;
};

KERNEL(Arguments p) {
  await_predecessor();
  const Extent& extent = p.epilogue.extent;
  sweep(
      extent, &p.epilogue.out,
      [&](const Row& row, i64 column) {
        Halves halves;
        if constexpr (!EMPTY_SUM) {
          halves.first = {p.product, row, column, extent.columns};
          if constexpr (GATED)
            halves.second = {p.product, row, column + extent.columns, 2 * extent.columns};
        }
        return halves;
      },
      [&](const Row& row, i64 column, Halves& halves) {
        Pack<Source, LANES> first = {}, second = {};
        if constexpr (!EMPTY_SUM) {
          first = halves.first.open();
          if constexpr (GATED) second = halves.second.open();
        }
        p.epilogue.finish(row, column, first, second);
      });
}
