// The reducer (see reducer.cuh) that multiplies each tile's values by their rows of `v`. The first
// product's columns are this product's K, so the spans are its split-K, and sum_parts.cu adds them.
//
// `v` is read straight from global memory, as pack_v.cu has laid it out. All of a block's warps
// read the same rows of it at about the same time, so most of those loads hit L1.

#include "mma.cuh"
#include "packed_v.cuh"
#include "reducer.cuh"
#include "tree.cuh"

template <class Packed>
__forceinline__ const Packed* packed_rows(const Arguments& p, const Span& span, int offset) {
  return reinterpret_cast<const Packed*>(
      row_start(p.packed_v, span.top.moved_to(span.left + offset)));
}

__forceinline__ void store_total(const Arguments& p, const Span& span, int row, int column,
                                 Total total) {
  if (row < span.rows && column < p.kept)
    element<Total>(p.partials.values, span.row(row), span.group * p.kept + column) = total;
}

// Each lane sums over its own columns, and the lanes that share a row add up their sums at the end.
template <class Places>
class FmaChain {
  Total totals[Places::ROWS][V_WIDTH];

 public:
  __forceinline__ void start(const Arguments&, const Span&) { memset(totals, 0, sizeof(totals)); }

  __forceinline__ void add(const Arguments& p, const Span& span, int offset,
                           LaneValues<Places>& values) {
    fill_edge<Places>(span, offset, values, Result{});
    auto packed = packed_rows<FmaVector>(p, span, offset);
#pragma unroll
    for (int j = 0; j < Places::COLUMNS; ++j)
#pragma unroll
      for (int first = 0; first < V_WIDTH; first += V_VECTOR) {
        FmaVector v = packed[fma_vector_index(Places::column(j), first)];
#pragma unroll
        for (int i = 0; i < Places::ROWS; ++i)
#pragma unroll
          for (int e = 0; e < V_VECTOR; ++e)
            totals[i][first + e] =
                fma(convert<Total>(values[i].at[j]), v.at[e], totals[i][first + e]);
      }
  }

  __forceinline__ void store(const Arguments& p, const Span& span) {
#pragma unroll
    for (int i = 0; i < Places::ROWS; ++i)
#pragma unroll
      for (int column = 0; column < V_WIDTH; ++column) {
        Total total = totals[i][column];
#pragma unroll
        for (int distance = 1; distance < Places::LANES; distance *= 2)
          total += shuffle_xor(total, distance);
        if (lane() % Places::LANES == column % Places::LANES)
          store_total(p, span, Places::row(i), column, total);
      }
  }
};

// The values must be in the tensor cores' layout, which the sums then have too; see fragments.cuh.
template <class Places>
class MmaChain {
  static constexpr int ROWS = Places::ROWS, SUMS = (V_WIDTH + 7) / 8 * 2;  // a lane's, in each row
  // In float32, the tensor cores accumulate this many blocks of `v` before each proper rounding.
  static constexpr int BLOCKS = Places::COLUMNS % 8 ? 1 : 2;
  using Sums = Total[ROWS][SUMS];
  Sums totals;

  template <class Values>
  static __forceinline__ void add_doubles(Sums& sums, const Values& values, const MmaVector* v) {
#pragma unroll
    for (int j = 0; j < Places::COLUMNS; j += 4)
#pragma unroll
      for (int s = 0; s < SUMS; s += 2) {
        MmaVector right = v[mma_vector_index(4 * j, 4 * s, 0, lane())];
#pragma unroll
        for (int e = 0; e < 4; ++e)
#pragma unroll
          for (int i = 0; i < ROWS; i += 2)
            mma(sums[i] + s, sums[i + 1] + s, convert<double>(values[i].at[j + e]),
                convert<double>(values[i + 1].at[j + e]), right.values.at[e]);
      }
  }

  // Add the products of BLOCKS blocks, from the lane's j-th column on.
  template <class Values>
  static __forceinline__ void add_blocks(Sums& sums, const Values& values, const MmaVector* v,
                                         int j) {
    LeftFragment<Second> left[ROWS / 2][BLOCKS];
#pragma unroll
    for (int i = 0; i < ROWS; i += 2)
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
        left[i / 2][block] = LeftFragment<Second>::of(values[i].at + j + 4 * block,
                                                      values[i + 1].at + j + 4 * block);
    for_each_part_product<part_count<Second>>([&](int own_part, int part) {
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
#pragma unroll
        for (int s = 0; s < SUMS; s += 2) {
          MmaVector right = v[mma_vector_index(4 * j + 16 * block, 4 * s, part, lane())];
#pragma unroll
          for (int i = 0; i < ROWS; i += 2)
            mma<PartOf<Second>>(sums[i] + s, sums[i + 1] + s, left[i / 2][block].parts[own_part],
                                right.values.at[0], right.values.at[1]);
        }
    });
  }

  // The slow path of float32, for a tile with a sum that is not finite. Either a value is an
  // infinity or NaN, which the parts cannot represent, or the scaled parts have overflowed.
  template <class Values>
  __forceinline__ void redo_non_finite(const Arguments& p, const Span& span, int offset,
                                       const Values& values, Sums& sums) const {
    auto flat = bit_cast<Vector<float, ROWS * SUMS>>(sums);
    if (__builtin_expect(!__any_sync(~0u, may_be_non_finite(flat.at)), true)) return;
    bool needs_redo = false;  // a total that is already NaN cannot change
#pragma unroll
    for (int i = 0; i < ROWS * SUMS; ++i)
      needs_redo |= !isfinite(sums[i / SUMS][i % SUMS]) & !isnan(totals[i / SUMS][i % SUMS]);
    if (!__any_sync(~0u, needs_redo)) return;
    Sums exact = {};
#pragma unroll 1
    for (int k = 0; k < min(4 * Places::COLUMNS, span.columns - offset); ++k) {
      Row row = span.top.moved_to(span.left + offset + k);
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        float own = convert<float>(select(values[i], k / 8 * 2 + k % 2));
        float value = __shfl_sync(~0u, own, k % 8 / 2, 4);
#pragma unroll
        for (int s = 0; s < SUMS; ++s) {
          float v = accumulator_column(s) < p.kept
                        ? convert<float>(element<VSource>(p.v, row, accumulator_column(s)))
                        : 0;
          exact[i][s] = fmaf(value, v, exact[i][s]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS * SUMS; ++i)
      if (Total& sum = sums[i / SUMS][i % SUMS]; !isfinite(sum)) sum = exact[i / SUMS][i % SUMS];
  }

 public:
  __forceinline__ void start(const Arguments&, const Span&) { memset(totals, 0, sizeof(totals)); }

  template <class Values>
  __forceinline__ void add(const Arguments& p, const Span& span, int offset, Values& values) {
    fill_edge<Places>(span, offset, values, Result{});
    auto v = packed_rows<MmaVector>(p, span, offset);
    if constexpr (same<Second, double>) {
      add_doubles(totals, values, v);
    } else {
      Sums of_tile = {};  // tensor cores truncate, so they must not add to the totals themselves
#pragma unroll
      for (int j = 0; j < Places::COLUMNS; j += 4 * BLOCKS) {
        if constexpr (is_half<Second>) {
          add_blocks(of_tile, values, v, j);
        } else {
          Sums of_blocks = {};
          add_blocks(of_blocks, values, v, j);
#pragma unroll
          for (int i = 0; i < ROWS * SUMS; ++i)
            of_tile[i / SUMS][i % SUMS] += of_blocks[i / SUMS][i % SUMS] * EXACT_UNSCALE;
        }
      }
      if constexpr (same<Second, float>) redo_non_finite(p, span, offset, values, of_tile);
#pragma unroll
      for (int i = 0; i < ROWS * SUMS; ++i)
        totals[i / SUMS][i % SUMS] += of_tile[i / SUMS][i % SUMS];
    }
  }

  __forceinline__ void store(const Arguments& p, const Span& span) const {
#pragma unroll
    for (int i = 0; i < ROWS * SUMS; ++i)
      store_total(p, span, Places::row(i / SUMS), accumulator_column(i % SUMS),
                  totals[i / SUMS][i % SUMS]);
  }
};
