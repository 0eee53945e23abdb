// Tile indexing and the scalar multiply-add, which the kernels of this folder share.

#include "matrix.cuh"

// The position of one ROWS x COLUMNS output tile: its first row, with its batch index, and its
// first column.
template <int ROWS, int COLUMNS>
struct Item {
  Row top;
  i64 left;

  // Locate tile `number`, and return false if there is no such tile. Consecutive numbers advance
  // along M first if `goes_down`, and otherwise along N first.
  __forceinline__ bool find(const Extent& extent, unsigned number, bool goes_down) {
    unsigned down = (extent.rows + ROWS - 1) / ROWS;
    unsigned across = (extent.columns + COLUMNS - 1) / COLUMNS;
    unsigned inner = goes_down ? down : across, outer = goes_down ? across : down;
    unsigned first = number % inner, second = number / inner % outer;
    unsigned batch = number / inner / outer;
    top.index = i64(goes_down ? first : second) * ROWS;
    left = i64(goes_down ? second : first) * COLUMNS;
    bool exists = batch < extent.batches;
#pragma unroll
    for (int axis = BATCH_AXES - 1; axis > 0; --axis) {
      top.batch[axis] = batch % unsigned(extent.batch_shape[axis]);
      batch /= unsigned(extent.batch_shape[axis]);
    }
    top.batch[0] = batch;
    return exists;
  }

  __forceinline__ Row row(int offset) const { return top.moved_to(top.index + offset); }
};

template <class T>
__forceinline__ void accumulate(T& sum, T a, T b) {
  if constexpr (is_complex<T>)
    sum = {fma(-a.imag, b.imag, fma(a.real, b.real, sum.real)),
           fma(a.imag, b.real, fma(a.real, b.imag, sum.imag))};
  else sum = fma(a, b, sum);
}
