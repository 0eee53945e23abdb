// The reducer (see reducer.cuh) that finds the best k of each row, for k up to CAPACITY.
//
// The lanes that share a row hold its sorted list in their registers. In random order, only about
// k * ln(N / k) of a row's N values ever enter the list, so most of the time goes on finding that a
// lane's best value does not. merge_runs.cu merges the spans' lists.

#include "math.cuh"
#include "ranking.cuh"
#include "reducer.cuh"
#include "tree.cuh"

// A list of CAPACITY entries, best first, of which each of LANES lanes holds a consecutive part.
// The first CAPACITY - k are unbeatable, so that the k-th best is always in the last slot.
template <int LANES>
class SortedList {
  static constexpr int SLOTS = CAPACITY / LANES;
  using Item = Entry<int>;
  Item slots[SLOTS], last;  // every lane has a copy of the whole list's last entry

  static __forceinline__ int place() { return lane() % LANES; }
  static __forceinline__ int rank_of(int slot, int k) {
    return place() * SLOTS + slot + k - CAPACITY;
  }

  static __forceinline__ Item from_lane(Item item, int source) {
    return by_words(item, [&](u32 word) { return __shfl_sync(~0u, word, source, LANES); });
  }

  // Insert an item that is the same in all LANES lanes. Nothing changes unless it beats `last`.
  __forceinline__ void insert(Item item) {
    Item above = from_lane(slots[SLOTS - 1], place() - 1);
    bool beats_above = place() > 0 && item.beats(above);
#pragma unroll
    for (Item& slot : slots) {
      Item own = slot;
      bool beats_own = item.beats(own);
      if (beats_own) slot = beats_above ? above : item;
      above = own, beats_above = beats_own;
    }
    last = from_lane(slots[SLOTS - 1], LANES - 1);
  }

  // Insert each lane's own item in turn, if it still beats `last` by then.
  __forceinline__ void offer(Item item) {
    while (u32 bidders = __ballot_sync(~0u, item.beats(last))) {
      int source = __ffs(bidders >> lane() - place() | 1 << LANES - 1) - 1;
      insert(from_lane(item, source));
      if (place() == source) item = Item::padding();
    }
  }

  // Return a bit for each element that may beat `last`. This is quicker than comparing keys.
  template <int N>
  __forceinline__ u32 contenders(const Vector<Work, N>& elements) const {
    Work bound = value_of(last.key);
    auto contends = [&](Work x) { return SEEKS_MAX ? !(x < bound) : x <= bound; };
    float bits = as_tree<0, N>(
        [&](int i) { return float(contends(elements.at[N - 1 - i])); },
        [](float high, float low, int places) { return fmaf(high, 1 << places, low); });
    return bound == bound ? u32(bits) : (1 << N) - 1;
  }

 public:
  __forceinline__ void start(int k) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
      slots[slot] = rank_of(slot, k) < 0 ? Item::unbeatable() : Item::padding();
    last = k ? Item::padding() : Item::unbeatable();
  }

  // `index_of(i)` is the index of element i, and increases with i.
  template <int N, class IndexOf>
  __forceinline__ void add(const Vector<Work, N>& elements, IndexOf index_of) {
    static_assert(N <= 24, "`contenders` sums the bits in a float");
    auto better = [](Work a, Work b, int) { return SEEKS_MAX ? at_least(a, b) : fmin(a, b); };
    Work best = as_tree<0, N>([&](int i) { return elements.at[i]; }, better);
    u32 waiting = Item{key_of(best), index_of(0)}.beats(last) ? ~0u : 0;
    // Taking from the two ends in turn finds the best of sorted elements early.
    for (bool from_right = false; __any_sync(~0u, waiting); from_right = !from_right) {
      waiting &= contenders(elements);
      int i = from_right ? 31 - __clz(waiting) : __ffs(waiting) - 1;
      offer(waiting ? Item{key_of(select(elements, i)), index_of(i)} : Item::padding());
      waiting &= ~(1u << (i & 31));
    }
  }

  __forceinline__ void store(const Partials& to, const Row& row, const Span& span, int k) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      auto [key, index] = slots[slot];
      if (int rank = rank_of(slot, k); rank >= 0)
        store_entry(to, row, span.group * k + rank, {key, span.left + index});
    }
  }
};

template <class Places>
class Reducer {
  static constexpr int CHUNKS = (Places::COLUMNS + CHUNK_LIMIT - 1) / CHUNK_LIMIT;
  static constexpr int CHUNK = Places::COLUMNS / CHUNKS;
  static_assert(CHUNK * CHUNKS == Places::COLUMNS);
  SortedList<Places::LANES> lists[Places::ROWS];

 public:
  __forceinline__ void start(const Arguments& p, const Span& span) {
#pragma unroll
    for (int i = 0; i < Places::ROWS; ++i) lists[i].start(Places::row(i) < span.rows ? p.kept : 0);
  }

  // A value past the matrix's edge is the worst there is, and its index loses any tie.
  __forceinline__ void add(const Arguments&, const Span& span, int offset,
                           LaneValues<Places>& values) {
    fill_edge<Places>(span, offset, values, worst_value());
#pragma unroll
    for (int i = 0; i < Places::ROWS; ++i) {
      auto chunks = bit_cast<Vector<Vector<Work, CHUNK>, CHUNKS>>(values[i]);
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c)
        lists[i].add(chunks.at[c], [&](int j) { return offset + Places::column(c * CHUNK + j); });
    }
  }

  __forceinline__ void store(const Arguments& p, const Span& span) const {
#pragma unroll
    for (int i = 0; i < Places::ROWS; ++i)
      if (Places::row(i) < span.rows)
        lists[i].store(p.partials, span.row(Places::row(i)), span, p.kept);
  }
};
