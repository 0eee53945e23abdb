// A warp's WARP_M x WARP_N tile of accumulators, with one implementation for each kind of element
// type: FMA, half-precision tensor cores or float64 tensor cores. All have the same interface:
// - TERMS is the number of elements of K that one call to `add` covers.
// - `add(a, b, top, left, k)` accumulates the product of the rows of `a` from `top` and the rows of
//   `b` from `left`, starting at `k`. Both are tiles in shared memory (see shared_panel.cuh).
// - `at(i, j)` is the lane's accumulator for row `row(i)` and column `column(j)` of the warp's
//   tile.

#include "item.cuh"
#include "mma.cuh"
#include "shared_panel.cuh"
#include "warp.cuh"

// FMA for float32 and complex64, whose inputs tensor cores would round. The lanes form a grid of 4
// along M by 8 along N.
template <class T>
struct FmaTile {
  static constexpr int ROWS = WARP_M / 4, COLUMNS = WARP_N / 8, TERMS = 16 / sizeof(T);
  T sums[ROWS][COLUMNS];

  // Return the index of a lane's i-th row or column. The assignment makes each of the lane's
  // shared-memory loads 16 bytes wide and free of bank conflicts.
  template <class Panel, int LANES>
  static __forceinline__ int place(int position, int i) {
    return Panel::K_MAJOR ? i * LANES + position
                          : (i / TERMS * LANES + position) * TERMS + i % TERMS;
  }
  static __forceinline__ int row(int i) { return place<PanelA, 4>(lane() / 8, i); }
  static __forceinline__ int column(int j) { return place<PanelB, 8>(lane() % 8, j); }
  __forceinline__ T at(int i, int j) const { return sums[i][j]; }

  template <int N, class Panel, class Place>
  static __forceinline__ void load(T (&values)[N][TERMS], Panel& panel, Place place, int k) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      int first = i / TERMS * TERMS, term = i % TERMS;
      auto& start = Panel::K_MAJOR ? panel.at(place(i), k) : panel.at(place(first), k + term);
      uint4 word = reinterpret_cast<uint4&>(start);
      auto loaded = bit_cast<Vector<T, TERMS>>(word);
#pragma unroll
      for (int e = 0; e < TERMS; ++e)
        (Panel::K_MAJOR ? values[i][e] : values[first + e][term]) = loaded.at[e];
    }
  }

  __forceinline__ void add(PanelA& a, PanelB& b, int top, int left, int k) {
    T rows[ROWS][TERMS], columns[COLUMNS][TERMS];
    load(rows, a, [&](int i) { return top + row(i); }, k);
    load(columns, b, [&](int j) { return left + column(j); }, k);
#pragma unroll
    for (int term = 0; term < TERMS; ++term)
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) accumulate(sums[i][j], rows[i][term], columns[j][term]);
  }
};

// The accumulator layout of mma.sync; see mma.cuh.
struct MmaPlaces {
  static constexpr int ROWS = WARP_M / 8, COLUMNS = WARP_N / 4;
  static __forceinline__ int row(int i) { return accumulator_row(i); }
  static __forceinline__ int column(int j) { return accumulator_column(j); }
};

template <class T>
struct HalfTile : MmaPlaces {
  static constexpr int TERMS = 16;
  float sums[ROWS][COLUMNS];

  __forceinline__ float at(int i, int j) const { return sums[i][j]; }

  // Load 16 rows by 16 elements of K, as four 8 x 8 matrices: rows 0-7 and rows 8-15 for the first
  // 8 elements of K, and then the same rows for the other 8.
  template <class Panel>
  static __forceinline__ Vector<unsigned, 4> load(Panel& panel, int row, int k) {
    row += lane() / 8 % 2 * 8, k += lane() / 16 * 8;
    (Panel::K_MAJOR ? row : k) += lane() % 8;
    return load_matrices<!Panel::K_MAJOR>(__cvta_generic_to_shared(&panel.at(row, k)));
  }

  __forceinline__ void add(PanelA& a, PanelB& b, int top, int left, int k) {
    Vector<unsigned, 4> rows[ROWS / 2];
#pragma unroll
    for (int i = 0; i < ROWS; i += 2) rows[i / 2] = load(a, top + 8 * i, k);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += 4) {
      auto [first, second, first_later, second_later] = load(b, left + 4 * j, k).at;
#pragma unroll
      for (int i = 0; i < ROWS; i += 2) {
        mma<T>(sums[i] + j, sums[i + 1] + j, rows[i / 2], first, first_later);
        mma<T>(sums[i] + j + 2, sums[i + 1] + j + 2, rows[i / 2], second, second_later);
      }
    }
  }
};

// Tensor cores for float64, and for complex128 as four real products.
template <class T>
struct DoubleTile : MmaPlaces {
  static constexpr int TERMS = 4;
  double real[ROWS][COLUMNS], imag[ROWS][COLUMNS];

  __forceinline__ T at(int i, int j) const {
    if constexpr (is_complex<T>) return {real[i][j], imag[i][j]};
    else return real[i][j];
  }

  __forceinline__ void add(PanelA& a, PanelB& b, int top, int left, int k) {
    int term = k + lane() % 4;
    T rows[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i] = a.at(top + row(i), term);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += 2) {
      T right = b.at(left + row(j / 2), term);
#pragma unroll
      for (int i = 0; i < ROWS; i += 2) {
        auto multiply = [&](auto& sums, double upper, double lower, double factor) {
          mma(sums[i] + j, sums[i + 1] + j, upper, lower, factor);
        };
        T upper = rows[i], lower = rows[i + 1];
        if constexpr (is_complex<T>) {
          multiply(real, upper.real, lower.real, right.real);
          multiply(imag, upper.real, lower.real, right.imag);
          multiply(real, upper.imag, lower.imag, -right.imag);
          multiply(imag, upper.imag, lower.imag, right.real);
        } else {
          multiply(real, upper, lower, right);
        }
      }
    }
  }
};

template <class T>
__forceinline__ auto zero_tile() {
  if constexpr (is_half<T>) return HalfTile<T>{};
  else if constexpr (same<T, double> || same<T, Complex<double>>) return DoubleTile<T>{};
  else return FmaTile<T>{};
}

using WarpTile = decltype(zero_tile<Source>());
