// Loads of the epilogue's inputs, which deliver them in wgmma's accumulator layout, one patch (16
// rows by PATCH_COLUMNS columns) at a time. Most inputs are loaded before a tile's main loop, which
// hides their latency.
//
// The constants describe the epilogue's operands:
// - ROW_VECTORS has a bit set for each operand whose rows are all the same, such as a bias. With
//   ROW_VECTORS_ALIGNED, those operands can be loaded as aligned pairs of elements.
// - ALIGNED refers to the inputs that are full matrices, such as a residual.
// - HOLDS_ADDEND means that there is exactly one full matrix, that it is aligned and has a 16-bit
//   type, and that it is held in registers during the main loop.

#include "patch.cuh"
#include "staging.cuh"

constexpr int STRIPS = (RESULT_N + 63) / 64;  // a strip is 64 columns of the tile

template <OperandName OPERAND>
constexpr bool is_row_vector = ROW_VECTORS >> int(OPERAND) & 1;

// The inputs that a lane holds in registers during a tile's main loop. They are in the layout that
// is fastest to load, and `load_fragment` later shuffles them into the accumulator layout.
struct HeldInputs {
  Vector<Result, 2> addend_vectors[OPERANDS][BRANCHES][STRIPS];  // two columns of every 64
  Vector<Work, 2> other_vectors[OPERANDS][BRANCHES][STRIPS];
  Work per_row[OPERANDS][SLABS][2];
  Vector<u32, 4> addend[BRANCHES][SLABS][2][RESULT_N / 32];  // 8 of every 32 columns, in 2 rows
};

template <OperandName OPERAND, class Held>
__forceinline__ auto& strips_of(Held& held, int branch) {
  if constexpr (is_addend<OPERAND>) return held.addend_vectors[int(OPERAND)][branch];
  else return held.other_vectors[int(OPERAND)][branch];
}

template <class T>
__forceinline__ T shuffled(const T& value, int source_lane) {
  return by_words(value, [&](u32 word) { return __shfl_sync(~0u, word, source_lane); });
}

// A `memory` for a dry run of `evaluate_epilogue`, whose only effect is to start loading or
// prefetching the inputs.
struct Prefetcher {
  Patch first;
  HeldInputs& held;
  bool has_new_rows;

  template <OperandName OPERAND, class T>
  __forceinline__ Vector<T, 1> load(const Matrix& matrix, int branch) const {
    if constexpr (is_per_row<OPERAND>) {
      if (!has_new_rows) return {};
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) {
        T value = first.fetch<T, 1>(matrix, 0, i / 2 * SLAB + i % 2 * 8 + lane() / 4, 0).at[0];
        held.per_row[int(OPERAND)][i / 2][i % 2] = convert<Work>(convert<Taken<OPERAND>>(value));
      }
    } else if constexpr (is_row_vector<OPERAND> && ROW_VECTORS_ALIGNED) {
      // Load each pair with one instruction. Any use of a loaded value before the main loop, even
      // packing two halves into a register, would wait for the load and delay the first wgmma.
      struct alignas(2 * sizeof(T)) Pair {
        Vector<T, 2> values;
      };
      int last = (int(first.extent.columns) - first.tile.column) / 2 - 1;
      auto pairs = reinterpret_cast<const Pair*>(first.address(matrix, branch, 0, 0));
#pragma unroll
      for (int i = 0; i < STRIPS; ++i) {
        Pair pair = pairs[min(i * 32 + lane(), last)];
        strips_of<OPERAND>(held, branch)[i] = convert_all<Taken<OPERAND>>(pair.values);
      }
    } else if constexpr (is_row_vector<OPERAND>) {
      int last = int(first.extent.columns) - 1 - first.tile.column;
      const char* start = first.address(matrix, branch, 0, 0);
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; ++i) {
        u32 column = min(i / 2 * 64 + 2 * lane() + i % 2, last);
        const char* from = start + column * matrix.column_stride;
        strips_of<OPERAND>(held, branch)[i / 2].at[i % 2] =
            convert<Taken<OPERAND>>(*reinterpret_cast<const T*>(from));
      }
    } else if constexpr (HOLDS_ADDEND) {
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i)
#pragma unroll
        for (int j = 0; j < RESULT_N / 32; ++j) {
          int row = i / 2 * SLAB + i % 2 * 8 + lane() / 4, column = 32 * j + lane() % 4 * 8;
          held.addend[branch][i / 2][i % 2][j] =
              bit_cast<Vector<u32, 4>>(first.fetch<T, 8>(matrix, branch, row, column));
        }
    } else if constexpr (ALIGNED) {
      int row = lane() / PATCH_ROWS * SLAB + lane() % PATCH_ROWS;
#pragma unroll
      for (int column = 0; column < RESULT_N; column += 128 / sizeof(T))
        if (lane() < SLABS * PATCH_ROWS && first.has(row, column))
          asm volatile(
              "prefetch.global.L2 [%0];" ::"l"(first.address(matrix, branch, row, column)));
    }
    return {};
  }

  template <OperandName, class Values>
  __forceinline__ void store(const Matrix&, int, const Values&) const {}
};

// Unless the tile `has_new_rows`, `held` already has the inputs that are constant along a row.
__forceinline__ void prefetch_epilogue(const Arguments& p, const Tile& tile, bool has_new_rows,
                                       HeldInputs& held) {
  Vector<Work, 1> nothing[BRANCHES] = {};
  evaluate_epilogue(p.epilogue, Prefetcher{{p.extent, tile, 0, 0}, held, has_new_rows}, nothing);
}

template <OperandName OPERAND, class T>
__forceinline__ auto load_fragment(const Patch& patch, const HeldInputs& held, const Matrix& matrix,
                                   int branch) {
  using Element = Taken<OPERAND>;
  int g = lane() / 4, t = lane() % 4;
  Vector<Element, 2> pairs[FRAGMENT / 4][2];  // indexed by 8-column group, then by row
#pragma unroll
  for (int j = 0; j < FRAGMENT / 4; ++j)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int row = g + 8 * half, column = 8 * j + 2 * t, in_tile = patch.right + 8 * j;
      if constexpr (is_per_row<OPERAND>) {
        Element value = convert<Element>(held.per_row[int(OPERAND)][patch.down / SLAB][half]);
        pairs[j][half] = {value, value};
      } else if constexpr (is_row_vector<OPERAND>) {
        const auto& strip = strips_of<OPERAND>(held, branch)[in_tile / 64];
        pairs[j][half] = half ? pairs[j][0] : shuffled(strip, in_tile % 64 / 2 + t);
      } else if constexpr (HOLDS_ADDEND) {
        if (j % 4 != 0) continue;
        Vector<u32, 4> words = held.addend[branch][patch.down / SLAB][half][in_tile / 32];
        transpose_in_quad(words.at);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[j + i][half] = convert_all<Element>(bit_cast<Vector<T, 2>>(words.at[i]));
      } else if constexpr (ALIGNED) {
        pairs[j][half] = convert_all<Element>(patch.fetch<T, 2>(matrix, branch, row, column));
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          pairs[j][half].at[i] =
              convert<Element>(patch.fetch<T, 1>(matrix, branch, row, column + i).at[0]);
      }
    }
  return bit_cast<Fragment<Element>>(pairs);
}

// The `load` half of a `memory` for `evaluate_epilogue`. Derived structs add `store`.
struct PatchInputs {
  Patch patch;
  const HeldInputs& held;

  template <OperandName OPERAND, class T>
  __forceinline__ auto load(const Matrix& matrix, int branch) const {
    return load_fragment<OPERAND, T>(patch, held, matrix, branch);
  }
};

// Call `visit(patch, products)` for each of the warp's patches in a tile, from left to right.
// `products` has the patch's accumulators, for both halves of N if the activation is gated.
template <class Visit>
__forceinline__ void for_each_patch(const Arguments& p, const Tile& tile, const Accumulators& sums,
                                    Visit visit) {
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
      visit(Patch{p.extent, tile, slab * SLAB, right}, products);
    }
}
