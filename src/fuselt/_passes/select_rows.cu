// The epilogue and a search for the best k, for a product that is already in global memory. Each
// block takes one group of columns of one row, and stores its best `p.kept` entries in order.
//
// The block appends each value that beats its k-th best so far to a buffer in shared memory. When
// enough have gathered, it sorts the buffer and keeps the best k. The order of the appends varies
// from run to run, but no two entries are equal, so the sorted buffer does not. A k that is too
// large for this has groups no wider than the buffer, which are then simply sorted.
//
// Upper-case names and types that no header declares are set at compile time by select.py.

#include "ranking.cuh"
#include "shared_memory.cuh"
#include "strided_epilogue.cuh"
#include "tile_order.cuh"

constexpr int ROUND = THREADS * VECTOR_WIDTH;  // the columns that the block tests at a time
static_assert(ROUND <= LONGEST_ROUND);
using Item = Entry<i64>;

class Buffer {
  i64* indices;
  Key* keys;

 public:
  __forceinline__ explicit Buffer(int capacity)
      : indices(reinterpret_cast<i64*>(shared_memory)),
        keys(reinterpret_cast<Key*>(indices + capacity)) {}

  __forceinline__ Item get(int i) const { return {keys[i], indices[i]}; }
  __forceinline__ void set(int i, Item item) const { keys[i] = item.key, indices[i] = item.index; }

  // Sort the first `count` entries, best first. In this form of the bitonic network, every exchange
  // moves the better entry to the lower place, so the places from `count` on can be left out.
  __forceinline__ void sort(int count) const {
    for (int half = 1; half < count; half *= 2)
      for (int distance = half; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x;; pair += THREADS) {
          int low = 2 * pair - (pair & distance - 1);
          int high = low ^ (distance == half ? 2 * half - 1 : distance);
          if (low >= count) break;
          if (high >= count) continue;
          Item first = get(low), second = get(high);
          if (second.beats(first)) set(low, second), set(high, first);
        }
        __syncthreads();
      }
  }
};

KERNEL(Arguments p) {
  __shared__ int appended;
  const Extent& extent = p.extent;
  i64 group = blockIdx.x % u32(p.groups), flat_row = blockIdx.x / u32(p.groups);
  if (flat_row >= extent.rows * extent.batches) return;
  Row row(extent, flat_row / extent.rows, flat_row % extent.rows);
  i64 left = group * p.partials.width, stop = min(left + p.partials.width, extent.columns);
  Buffer buffer(p.capacity);
  wait_for_previous_kernel();

  // A later piece of the columns continues from the lists that the earlier pieces have left.
  int kept = p.kept, count = p.continues ? kept : 0;
  for (int i = threadIdx.x; i < count; i += THREADS)
    buffer.set(i, load_entry(p.partials, row, group * kept + i));
  if (threadIdx.x == 0) appended = count;
  __syncthreads();
  Item last = count ? buffer.get(kept - 1) : Item::padding();

  Vector<Source, VECTOR_WIDTH> products[BRANCHES];
  auto column_in = [&](int round) {
    return left + i64(round) * ROUND + threadIdx.x * VECTOR_WIDTH;
  };
  auto fetch = [&](int round) {
    if (column_in(round) >= stop) return;
#pragma unroll
    for (int branch = 0; branch < BRANCHES; ++branch)
      products[branch] =
          read<Source, VECTOR_WIDTH>(p.product, row, branch * extent.columns + column_in(round),
                                     (branch + 1) * extent.columns);
  };
  TileOrder<true> rounds((max(stop - left, 0LL) + ROUND - 1) / ROUND);
  fetch(0);
  for (int sorted = count; rounds.has_tile();) {
    i64 column = column_in(rounds.tile());
    Vector<Work, VECTOR_WIDTH> values = {};
    if (column < stop) values = strided_result(p, row, column, products);
    rounds.advance();
    if (rounds.has_tile()) fetch(rounds.tile());
    bool has_appended = false;
#pragma unroll
    for (int i = 0; i < VECTOR_WIDTH; ++i) {
      Item item = {key_of(values.at[i]), p.first_column + column + i};
      if (column + i < stop && item.beats(last))
        buffer.set(atomicAdd(&appended, 1), item), has_appended = true;
    }
    if (__syncthreads_or(has_appended)) {
      count = appended;
      __syncthreads();
    }
    bool must_sort = !rounds.has_tile() || count > min(2 * kept + 64, int(p.capacity) - ROUND);
    if (count > sorted && must_sort) {
      buffer.sort(count);
      sorted = count = min(count, kept);
      if (count == kept) last = buffer.get(kept - 1);
      if (threadIdx.x == 0) appended = count;
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < kept; i += THREADS)
    store_entry(p.partials, row, group * kept + i, i < count ? buffer.get(i) : Item::padding());
}
