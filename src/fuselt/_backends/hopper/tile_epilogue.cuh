// The fused epilogue on wgmma's accumulators, and its stores. The arithmetic is in the generated
// function `evaluate_epilogue`.
//
// Each warp processes its own rows one patch (16 rows by PATCH_COLUMNS columns) at a time, so the
// epilogue needs no barrier wider than a warp.
//
// Keep the arithmetic short. On an H100 at M x K x N = 4096 x 768 x 3072, each instruction that an
// activation executes per element costs about 1.4% of the kernel's time, even with PINGPONG. Giving
// the epilogue more registers or more parallelism does not help.

#include "epilogue_inputs.cuh"

struct PatchMemory : PatchInputs {
  const Arguments& p;
  Staging& staging;

  template <OperandName OPERAND>
  __forceinline__ void store(const Matrix& matrix, int branch,
                             const Fragment<Result>& values) const {
    int buffer = staging.put(values);
    if constexpr (STORES_BY_TMA) {
      const TensorMap& map = p.stores[OPERAND == OperandName::out ? 0 : 1 + branch];
      if (is_elected()) store_box(shared_address(buffer), map, patch.corner());
    } else {
      char* to = patch.address(matrix, branch, 0, lane());
#pragma unroll
      for (int row = 0; row < PATCH_ROWS; ++row, to += matrix.row_stride)
#pragma unroll
        for (int column = 0; column < PATCH_COLUMNS; column += 32) {
          const char* from =
              shared_memory + buffer + swizzled(row, (column + lane()) * sizeof(Result));
          if (patch.has(row, column + lane()))
            *reinterpret_cast<Result*>(to + column * matrix.column_stride) =
                *reinterpret_cast<const Result*>(from);
        }
    }
  }

  // Store one bit per element. The four lanes of a quad combine their bits for 32 columns of a row,
  // and each lane then stores one byte.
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
        if (patch.has(g + 8 * half, column + 8 * t))
          element<unsigned char>(matrix, patch.row_at(g + 8 * half),
                                 (patch.corner().inner + column) / 8 + t) = bits >> 8 * t;
      }
  }
};

class TileEpilogue {
  Staging staging;

 public:
  __forceinline__ explicit TileEpilogue(int warp) : staging(warp) {}

  static __forceinline__ void prefetch_maps(const Arguments& p) {
    if constexpr (STORES_BY_TMA)
      for (const TensorMap& map : p.stores) prefetch_map(map);
  }

  __forceinline__ void prepare(Accumulators&) const {}

  __forceinline__ void apply(const Arguments& p, const Tile& tile, const HeldInputs& held,
                             const Accumulators& sums) {
    for_each_patch(p, tile, sums, [&](const Patch& patch, const auto& products) {
      evaluate_epilogue(p.epilogue, PatchMemory{{patch, held}, p, staging}, products);
    });
  }

  __forceinline__ void start_span(const Arguments&, const Tile&) const {}
  __forceinline__ void end_span(const Arguments&) const {}
  __forceinline__ void drain() const { staging.drain(); }
};
