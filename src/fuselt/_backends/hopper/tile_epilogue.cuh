// The epilogue's loads and stores for wgmma's accumulators. Its arithmetic is `evaluate_epilogue`.
//
// Each warp takes its own rows through it a patch at a time, so it needs no wider barrier.
// ROW_VECTORS has a bit for each operand whose rows are all the same, such as a bias. ALIGNED
// speaks of the other inputs.

#include "scheduler.cuh"
#include "staging.cuh"

constexpr int SPANS = (RESULT_N + 63) / 64;  // of 64 columns
using Pair = Vector<Result, 2>;

template <OperandName OPERAND>
constexpr bool is_row_vector = ROW_VECTORS >> int(OPERAND) & 1;

// A tile's part of each row vector. A lane holds two columns of every 64, and shuffles them later.
struct RowVectors {
  Pair of[OPERANDS][BRANCHES][SPANS];
};

__forceinline__ Row row_of(const Tile& tile, int offset) {
  Row row;
  row.index = tile.row + offset;
#pragma unroll
  for (int axis = 0; axis < BATCH_AXES; ++axis) row.batch[axis] = tile.batch[2 - BATCH_AXES + axis];
  return row;
}

template <class T>
__forceinline__ T shuffled(const T& value, int source_lane) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words.at[i] = __shfl_sync(~0u, words.at[i], source_lane);
  return bit_cast<T>(words);
}

// Exchange words among each four lanes, so that word j of lane t becomes word t of lane j.
__forceinline__ void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      bool is_upper = lane() & bit;
      u32 other = __shfl_xor_sync(~0u, is_upper ? words[j] : words[j + bit], bit);
      words[j] = is_upper ? other : words[j];
      words[j + bit] = is_upper ? words[j + bit] : other;
    }
}

// Stands in for memory in a dry run of the epilogue, to start its loads before the product.
struct Prefetcher {
  const Extent& extent;
  const Tile& tile;
  RowVectors& vectors;

  template <OperandName OPERAND, class T>
  __forceinline__ Vector<T, 1> load(const Matrix& matrix, int branch) const {
    int columns = extent.columns;
    if constexpr (is_row_vector<OPERAND>) {
#pragma unroll
      for (int i = 0; i < 2 * SPANS; ++i) {
        int column = min(tile.column + i / 2 * 64 + 2 * lane() + i % 2, columns - 1);
        vectors.of[int(OPERAND)][branch][i / 2].at[i % 2] =
            convert<Result>(element<T>(matrix, row_of(tile, 0), branch * columns + column));
      }
    } else if constexpr (ALIGNED) {
      Row row = row_of(tile, lane() / PATCH_ROWS * SLAB + lane() % PATCH_ROWS);
      if (lane() < SLABS * PATCH_ROWS && row.index < extent.rows)
#pragma unroll
        for (int offset = 0; offset < RESULT_N; offset += 128 / sizeof(T))
          if (tile.column + offset < columns)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(
                &element<T>(matrix, row, branch * columns + tile.column + offset)));
    }
    return {};
  }

  template <OperandName, class Values>
  __forceinline__ void store(const Matrix&, int, const Values&) const {}
};

// The patch that is `down` rows and `right` columns from the warp's first element of a tile.
struct PatchMemory {
  const Arguments& p;
  const Tile& tile;
  const RowVectors& vectors;
  Staging& staging;
  int down, right;

  __forceinline__ int rows_left() const { return int(p.extent.rows) - tile.row - down; }
  __forceinline__ int columns_left() const { return int(p.extent.columns) - tile.column - right; }

  __forceinline__ char* address(const Matrix& matrix, int branch, int row, int column) const {
    i64 first = branch * p.extent.columns + tile.column + right;
    return row_start(matrix, row_of(tile, down + row)) + (first + column) * matrix.column_stride;
  }

  // Return N neighbouring elements of the patch, or zeros if they are outside the result.
  template <class T, int N>
  __forceinline__ Vector<T, N> fetch(const Matrix& matrix, int branch, int row, int column) const {
    struct alignas(N * sizeof(T)) Whole {
      Vector<T, N> values;
    };
    const char* start = address(matrix, branch, row, 0);
    i64 stride = ALIGNED ? sizeof(T) : matrix.column_stride;
    Whole whole = {};
    if (row < rows_left() && column < columns_left())
      whole = *reinterpret_cast<const Whole*>(start + column * stride);
    return whole.values;
  }

  template <OperandName OPERAND, class T>
  __forceinline__ Fragment<Result> load(const Matrix& matrix, int branch) const {
    int g = lane() / 4, t = lane() % 4;
    Pair pairs[FRAGMENT / 4][2];  // by eight columns, then by row
#pragma unroll
    for (int j = 0; j < FRAGMENT / 4; ++j) {
      if constexpr (is_row_vector<OPERAND>) {
        int column = right + 8 * j;
        const Pair& held = vectors.of[int(OPERAND)][branch][column / 64];
        pairs[j][0] = pairs[j][1] = shuffled(held, column % 64 / 2 + t);
        continue;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int row = g + 8 * half, column = 8 * j + 2 * t;
        if constexpr (ALIGNED &&
                      sizeof(T) == 2) {  // a pair at a time would waste half of each sector
          if (j % 4 != 0) continue;
          auto words = bit_cast<Vector<u32, 4>>(fetch<T, 8>(matrix, branch, row, 8 * (j + t)));
          transpose_in_quad(words.at);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            pairs[j + i][half] = convert_all<Result>(bit_cast<Vector<T, 2>>(words.at[i]));
        } else if constexpr (ALIGNED) {
          pairs[j][half] = convert_all<Result>(fetch<T, 2>(matrix, branch, row, column));
        } else {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            pairs[j][half].at[i] =
                convert<Result>(fetch<T, 1>(matrix, branch, row, column + i).at[0]);
        }
      }
    }
    return bit_cast<Fragment<Result>>(pairs);
  }

  template <OperandName OPERAND>
  __forceinline__ void store(const Matrix& matrix, int branch,
                             const Fragment<Result>& values) const {
    int buffer = staging.put(values);
    if constexpr (STORES_BY_TMA) {
      const TensorMap& map = p.stores[OPERAND == OperandName::out ? 0 : 1 + branch];
      if (is_elected())
        store_box(shared_address(buffer), map, tile.at(tile.column + right, tile.row + down));
    } else {
      char* to = address(matrix, branch, 0, lane());
#pragma unroll
      for (int row = 0; row < PATCH_ROWS; ++row, to += matrix.row_stride)
#pragma unroll
        for (int column = 0; column < PATCH_COLUMNS; column += 32) {
          const char* from =
              shared_memory + buffer + swizzled(row, (column + lane()) * sizeof(Result));
          if (row < rows_left() && column + lane() < columns_left())
            *reinterpret_cast<Result*>(to + column * matrix.column_stride) =
                *reinterpret_cast<const Result*>(from);
        }
    }
  }

  // Four lanes gather each 32 columns' bits of a row, and store a byte each.
  template <OperandName>
  __forceinline__ void store(const Matrix& matrix, int, const Fragment<bool>& values) const {
    int g = lane() / 4, t = lane() % 4;
#pragma unroll
    for (int column = 0; column < PATCH_COLUMNS; column += 32)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          bits |= u32(values.at[column / 2 + i / 2 * 4 + 2 * half + i % 2]) << i / 2 * 8 + i % 2;
        bits <<= 2 * t;
        bits |= __shfl_xor_sync(~0u, bits, 1);
        bits |= __shfl_xor_sync(~0u, bits, 2);
        if (g + 8 * half < rows_left() && column + 8 * t < columns_left())
          element<unsigned char>(matrix, row_of(tile, down + g + 8 * half),
                                 (tile.column + right + column) / 8 + t) = bits >> 8 * t;
      }
  }
};

__forceinline__ void prefetch_store_maps(const Arguments& p) {
  if constexpr (STORES_BY_TMA)
    for (const TensorMap& map : p.stores) prefetch_map(map);
}

// In these two, `tile.row` is the warp's first row.
__forceinline__ RowVectors prefetch_epilogue(const Arguments& p, const Tile& tile) {
  RowVectors vectors;
  Vector<Work, 1> nothing[BRANCHES] = {};
  evaluate_epilogue(p.epilogue, Prefetcher{p.extent, tile, vectors}, nothing);
  return vectors;
}

__forceinline__ void apply_tile_epilogue(const Arguments& p, const Tile& tile,
                                         const RowVectors& vectors, Staging& staging,
                                         const Accumulators& sums) {
#pragma unroll
  for (int right = 0; right < RESULT_N; right += PATCH_COLUMNS)
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      Fragment<Work> products[BRANCHES];
#pragma unroll
      for (int branch = 0; branch < BRANCHES; ++branch)
#pragma unroll
        for (int i = 0; i < FRAGMENT; ++i)
          products[branch].at[i] = sums[slab][(branch * RESULT_N + right) / 2 + i];
      evaluate_epilogue(p.epilogue, PatchMemory{p, tile, vectors, staging, slab * SLAB, right},
                        products);
    }
}
