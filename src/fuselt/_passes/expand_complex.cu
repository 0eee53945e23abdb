// Write each row of a complex matrix as two rows, which makes the real matrix that multiplies
// interleaved real and imaginary parts. complex_as_real.py has the algebra. The rows run along K if
// IS_K_MAJOR, and otherwise along N.
//
// Upper-case names and types that no header declares are set at compile time by expand_complex.py.

#include "elementwise.cuh"

KERNEL(Arguments p) {
  using Load = PendingLoad<Source, VECTOR_WIDTH>;
  wait_for_previous_kernel();
  i64 columns = p.extent.columns;
  for_each_vector(
      p.extent, nullptr,
      [&](const Row& row, i64 column) { return Load(p.source, row, column, columns); },
      [&](const Row& row, i64 column, Load& load) {
        Vector<Result, VECTOR_WIDTH> values = convert_all<Result>(load.values()), even, odd;
#pragma unroll
        for (int i = 0; i < VECTOR_WIDTH; ++i) {
          auto [real, imag] = values.at[i];
          even.at[i] = {real, IS_K_MAJOR ? -imag : imag};
          odd.at[i] = {IS_K_MAJOR ? imag : -imag, real};
        }
        write(p.even_rows, row, column, columns, even);
        write(p.odd_rows, row, column, columns, odd);
      });
}
