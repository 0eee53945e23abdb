// The total order of a search for the best k: by value with NaN as the greatest, and then by index.
// The best values are the largest if SEEKS_MAX is set, and otherwise the smallest.

#include "matrix.cuh"

// A value's key is an integer that is greater for a better value. Zeros of either sign have the
// same key, and so do all NaNs.
using Key = Choose<sizeof(Work) == 4, int, i64>;

template <class Integer>
constexpr Integer LARGEST = ~0ULL >> 65 - 8 * sizeof(Integer);

__forceinline__ Key with_ordered_negatives(Key bits) {
  return bits < 0 ? bits ^ LARGEST<Key> : bits;
}

__forceinline__ Key key_of(Work value) {
  Key key = value == value ? with_ordered_negatives(bit_cast<Key>(value + Work(0))) : LARGEST<Key>;
  return SEEKS_MAX ? key : ~key;
}

__forceinline__ Work value_of(Key key) {
  return bit_cast<Work>(with_ordered_negatives(SEEKS_MAX ? key : ~key));
}

__forceinline__ Work worst_value() { return __uint_as_float(SEEKS_MAX ? 0xff800000 : 0x7fffffff); }

template <class Index>
struct Entry {
  Key key;
  Index index;

  // This loses to every element of a row, and pads a list that has too few.
  static __forceinline__ Entry padding() { return {key_of(worst_value()), LARGEST<Index>}; }
  static __forceinline__ Entry unbeatable() { return {LARGEST<Key>, -1}; }

  __forceinline__ bool beats(const Entry& other) const {
    if constexpr (sizeof(Entry) == 8) return packed() > other.packed();
    else return key > other.key | key == other.key & index < other.index;
  }

 private:
  __forceinline__ i64 packed() const { return i64(key) << 32 | u32(index) ^ LARGEST<int>; }
};

// Lists in global memory hold values and int64 indices, as the results do.
__forceinline__ Entry<i64> load_entry(const Partials& from, const Row& row, i64 place) {
  return {key_of(element<Work>(from.values, row, place)), element<i64>(from.extras, row, place)};
}

__forceinline__ void store_entry(const Partials& to, const Row& row, i64 place, Entry<i64> entry) {
  element<Work>(to.values, row, place) = value_of(entry.key);
  element<i64>(to.extras, row, place) = entry.index;
}
