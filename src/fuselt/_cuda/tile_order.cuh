// The order in which a block visits the tiles of a row: from left to right, or scrambled.
//
// A search for the best k keeps whatever beats its k-th best so far. On sorted data, that would be
// every value. In bit-reversed order, only about log2(count) of the tiles can set new records.

template <bool IS_SCRAMBLED>
class TileOrder {
  u32 count, visited = 0, counter = 0, current = 0;

 public:
  __forceinline__ explicit TileOrder(int tiles) : count(tiles) {}

  __forceinline__ bool has_tile() const { return visited < count; }
  __forceinline__ bool is_first() const { return visited == 0; }
  __forceinline__ bool is_last() const { return visited + 1 == count; }
  __forceinline__ int tile() const { return IS_SCRAMBLED ? current : visited; }

  __forceinline__ void advance() {
    if (++visited < count && IS_SCRAMBLED) {
      do current = __brev(++counter) >> __clz(count - 1);
      while (current >= count);
    }
  }
};
