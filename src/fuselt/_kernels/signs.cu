// Record, one bit an element, where z is not <= 0: all that ReLU's gradient needs.
// With ACTIVATES, also replace z by its activation.

#include "sweep.cuh"

static_assert(LANES == 8);

struct Arguments {
  Extent extent;
  Matrix z, signs;
  double slope;
};

KERNEL(Arguments p) {
  await_predecessor();
  sweep(
      p.extent, nullptr,
      [&](const Row& row, i64 column) {
        return Request<Result, 8>(p.z, row, column, p.extent.columns);
      },
      [&](const Row& row, i64 column, Request<Result, 8>& request) {
        auto values = convert_all<Sum>(request.open());
        unsigned bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          bits |= unsigned(!(values.at[i] <= 0)) << i;
          values.at[i] = activate(values.at[i], Sum(p.slope));
        }
        p.signs.at<unsigned char>(row, column / 8) = bits;
        if constexpr (ACTIVATES)
          write(p.z, row, column, p.extent.columns, convert_all<Result>(values));
      });
}
