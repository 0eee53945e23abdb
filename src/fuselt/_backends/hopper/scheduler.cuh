// The persistent tile scheduler: which output tiles each block computes, and in what order.

#include "layout.cuh"
#include "matrix.cuh"

// The coordinates of a tile's first element in the output.
struct Tile {
  int row, column, batch[2];

  __forceinline__ Coordinates at(int inner, int outer) const {
    return {inner, outer, {batch[0], batch[1]}};
  }

  __forceinline__ Tile moved(int down, int across) const {
    return {row + down * TILE_M, column + across * RESULT_N, {batch[0], batch[1]}};
  }
};

// A span is the unit of work that the scheduler gives to a block, and is normally one tile. With
// SWEEPS, which only row reductions use, a span is `span_columns` wide and is swept tile by tile,
// so that partial results stay in registers. With PINGPONG as well, a span is two tiles high, with
// one row of tiles for each warpgroup.
constexpr int SPAN_HEIGHT = SWEEPS && PINGPONG ? 2 : 1, SPAN_ROWS = SPAN_HEIGHT * TILE_M;
__forceinline__ u32 span_width(const Arguments& p) { return SWEEPS ? p.span_columns : RESULT_N; }

// Spans are dealt to the blocks round-robin, one matrix of the batch after another. Within a
// matrix, the order runs along M through a band of `band_height` spans before it advances along N,
// so that the operands stay in L2. A band's height is a multiple of the cluster size, so the blocks
// of a cluster always have the same columns. `down` and `across` count a matrix's spans along M and
// N.
class Scheduler {
  u32 width, down, across, count, band_height, inner_batches, last_row, last_column;

  __forceinline__ u32 index(int span) const { return blockIdx.x + span * gridDim.x; }

  // Return the last row or column at which a tile may start. TMA is slow to zero-fill out-of-bounds
  // elements, so a tile at the edge is shifted inwards, to a multiple of 8 elements to keep 16-byte
  // alignment. The shifted tile rewrites some of its neighbour's outputs with identical values.
  // That would corrupt a reduction, or an output that is also an input, so such launches set
  // `keeps_tiles_apart`.
  static __forceinline__ u32 last_start(const Arguments& p, int size, int tile_size) {
    return p.keeps_tiles_apart ? ~0u : max(0, size - tile_size + 7) / 8 * 8;
  }

 public:
  __forceinline__ explicit Scheduler(const Arguments& p)
      : width(span_width(p)),
        down(((u32(p.extent.rows) - 1) / SPAN_ROWS | cluster_size() - 1) + 1),
        across((u32(p.extent.columns) - 1) / width + 1),
        count(down * across * u32(p.extent.batches)),
        band_height(p.band_height),
        inner_batches(p.extent.batch_shape[BATCH_AXES - 1]),
        last_row(last_start(p, p.extent.rows, TILE_M)),
        last_column(last_start(p, p.extent.columns, RESULT_N)) {}

  __forceinline__ bool has_span(int span) const { return index(span) < count; }
  __forceinline__ u32 spans() const { return (count + gridDim.x - 1 - blockIdx.x) / gridDim.x; }

  // Return the number of tiles along N in the span that starts with the tile `first`.
  __forceinline__ int tiles_across(const Arguments& p, const Tile& first) const {
    return SWEEPS ? (min(width, u32(p.extent.columns) - first.column) - 1) / RESULT_N + 1 : 1;
  }

  // Return the first tile of this block's span number `span`. The result is meaningless unless
  // `has_span(span)`.
  __forceinline__ Tile first_tile(int span) const {
    u32 batch = IS_BATCHED ? index(span) / (down * across) : 0;
    u32 in_matrix = index(span) - batch * down * across;
    u32 top = in_matrix / (band_height * across) * band_height, in_band = in_matrix - top * across;
    u32 height = max(1u, min(band_height, down - top));
    u32 outer_batch = BATCH_AXES > 1 ? batch / inner_batches : 0;
    return {int(min((top + in_band % height) * SPAN_ROWS, last_row)),
            int(min(in_band / height * width, last_column)),
            {int(outer_batch), int(batch - outer_batch * inner_batches)}};
  }
};
