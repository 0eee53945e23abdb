// The epilogue and a search for the best k, for a product that is already in global memory. Each
// block takes one group of columns of one row, and stores its best `p.kept` entries. If `p.sorts`,
// they are in order. Otherwise only the worst is in its place, for the next piece to continue from.
//
// The block appends each value that beats its k-th best so far to a buffer in shared memory. When
// enough have gathered, a radix select finds the new k-th best, and the others are dropped. The
// order of the appends varies from run to run, but no two entries are equal, so the sorted result
// does not. If k and one round of columns do not fit in the buffer together, the planner makes
// each group no wider than the buffer, so that it cannot overflow.
//
// Upper-case names and types that no header declares are set at compile time by select.py.

#include "ranking.cuh"
#include "shared_memory.cuh"
#include "strided_epilogue.cuh"
#include "tile_order.cuh"
#include "warp.cuh"

constexpr int ROUND = THREADS * VECTOR_WIDTH;  // the columns that the block tests at a time
static_assert(ROUND <= LONGEST_ROUND);
using Item = Entry<i64>;

// The radix select orders entries by rank: the key, flipped so that better is smaller, and then the
// 64-bit index. This class holds the leading bytes of the wanted rank that are known so far.
class RankPrefix {
  using Unsigned = Choose<sizeof(Key) == 4, u32, u64>;
  Unsigned key = 0, key_mask = 0;
  u64 index = 0, index_mask = 0;
  int bytes = 0;

  static __forceinline__ Unsigned rank_of(Key key) { return key ^ LARGEST<Key>; }
  __forceinline__ int shift() const { return 8 * (sizeof(Key) + (is_in_key() ? -1 : 7) - bytes); }
  __forceinline__ bool is_in_key() const { return bytes < sizeof(Key); }

 public:
  __forceinline__ bool is_whole() const { return bytes == sizeof(Key) + 8; }

  // These take references, so that an index is loaded only when the keys tie.
  __forceinline__ bool matches(const Key& other, const i64& other_index) const {
    return (rank_of(other) & key_mask) == key &&
           (!index_mask || (other_index & index_mask) == index);
  }

  __forceinline__ int next_byte(const Key& other, const i64& other_index) const {
    return (is_in_key() ? u32(rank_of(other) >> shift()) : u32(other_index >> shift())) & 255;
  }

  __forceinline__ void append(u32 byte) {
    if (is_in_key()) key |= Unsigned(byte) << shift(), key_mask |= Unsigned(255) << shift();
    else index |= u64(byte) << shift(), index_mask |= 255ULL << shift();
    ++bytes;
  }
};

// Return the sum of `value` over this lane and those before it.
__forceinline__ int prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (int earlier = __shfl_up_sync(~0u, value, distance); lane() >= distance) value += earlier;
  return value;
}

class Buffer {
  i64* indices;
  Key* keys;

 public:
  __forceinline__ explicit Buffer(int capacity)
      : indices(reinterpret_cast<i64*>(shared_memory)),
        keys(reinterpret_cast<Key*>(indices + capacity)) {}

  __forceinline__ Item get(int i) const { return {keys[i], indices[i]}; }
  __forceinline__ void set(int i, Item item) const { keys[i] = item.key, indices[i] = item.index; }

  // Return the entry that would be at `place` if the first `count` were sorted.
  __forceinline__ Item select(int count, int place) const {
    static_assert(THREADS == 256);
    __shared__ int histogram[256], found;
    RankPrefix prefix;
    for (int candidates = count; candidates > 1 && !prefix.is_whole();) {
      histogram[threadIdx.x] = 0;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += THREADS)
        if (prefix.matches(keys[i], indices[i]))
          atomicAdd(histogram + prefix.next_byte(keys[i], indices[i]), 1);
      __syncthreads();
      // Every warp scans the histogram, which saves a broadcast. Each lane sums 8 bins, in an order
      // that avoids bank conflicts. Step 0 finds the 8 that hold `place`, and step 1 finds the bin.
      int own = 0, bin = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) own += histogram[8 * lane() + (i + lane() / 4) % 8];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        int total = prefix_sum(own), holder = __popc(__ballot_sync(~0u, total <= place));
        place -= __shfl_sync(~0u, total - own, holder);
        candidates = __shfl_sync(~0u, own, holder), bin = 8 * bin + holder;
        if (step == 0) own = lane() < 8 ? histogram[8 * bin + lane()] : 0;
      }
      prefix.append(bin);
      __syncthreads();
    }
    // If several entries match, they are all padding.
    for (int i = threadIdx.x; i < count; i += THREADS)
      if (prefix.matches(keys[i], indices[i])) atomicExch(&found, i);
    __syncthreads();
    return get(found);
  }

  // Keep the best `kept` of the first `count` entries, with the worst of them last. Return that.
  __forceinline__ Item keep_best(int count, int kept) const {
    __shared__ int survivors;
    if (threadIdx.x == 0) survivors = 0;
    Item last = select(count, kept - 1);
    for (int first = 0; first < count; first += THREADS) {
      Item item = first + threadIdx.x < count ? get(first + threadIdx.x) : last;
      __syncthreads();  // a survivor moves only to a place that has been read
      if (item.beats(last)) set(atomicAdd(&survivors, 1), item);
    }
    __syncthreads();
    for (int i = survivors + threadIdx.x; i < kept; i += THREADS) set(i, last);
    return last;
  }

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
  for (int settled = count; rounds.has_tile();) {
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
    // Select after the last round, at about 2k entries, or if another round could overflow the
    // buffer. `settled` is the count after the last selection.
    bool is_due = !rounds.has_tile() || count > min(2 * kept + 64, int(p.capacity) - ROUND);
    if (is_due && count > settled && count >= kept) {
      last = buffer.keep_best(count, kept);
      settled = count = kept;
      if (threadIdx.x == 0) appended = count;
      __syncthreads();
    }
  }
  if (p.sorts) buffer.sort(count);
  for (int i = threadIdx.x; i < kept; i += THREADS)
    store_entry(p.partials, row, group * kept + i, i < count ? buffer.get(i) : Item::padding());
}
