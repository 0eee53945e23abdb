// Reductions of a row to one value, in two steps. A first kernel divides each row into groups of
// consecutive columns and stores one partial result per group, and combine_partials.cu then merges
// each row's partial results. The order of operations is fixed and there are no atomics, so results
// are deterministic.
//
// Each reduction is a struct that holds the running state for some of one row's elements:
// - `neutral()` is an element that changes nothing, and `empty()` is the state of no elements.
// - `add(elements, index_of)` takes in elements that all come after the earlier ones in the row.
//   `index_of(i)` is element i's column within the group.
// - `merge(other)` takes in another state, and `result()` returns the reduction's value.
// - `store` and `load` move the state to and from the partial results.

#include "math.cuh"
#include "matrix.cuh"
#include "tree.cuh"

template <class T>
__forceinline__ T infinity() {
  return T(__uint_as_float(0x7f800000));
}

// Return the smallest representable number greater than x. Positive infinity is returned unchanged.
__forceinline__ float next_up(float x) { return fmaxf(__fadd_ru(x, 0x1p-149f), -0x1.fffffep127f); }
__forceinline__ double next_up(double x) {
  return fmax(__dadd_ru(x, 0x1p-1074), -0x1.fffffffffffffp1023);
}

template <int N, class Term>
__forceinline__ auto sum_of(Term term) {
  return as_tree<0, N>(term, [](auto left, auto right, int) { return add(left, right); });
}

template <class T>
struct Sum {
  T total;

  static __forceinline__ T neutral() { return {}; }
  static __forceinline__ Sum empty() { return {}; }

  template <int N, class IndexOf>
  __forceinline__ void add(const Vector<T, N>& elements, IndexOf) {
    total = ::add(total, sum_of<N>([&](int i) { return elements.at[i]; }));
  }

  __forceinline__ void merge(const Sum& other) { total = total + other.total; }
  __forceinline__ T result() const { return total; }

  __forceinline__ void store(const Partials& to, const Row& row, i64 group) const {
    element<T>(to.values, row, group) = total;
  }

  static __forceinline__ Sum load(const Partials& from, const Row& row, i64 group) {
    return {element<T>(from.values, row, group)};
  }
};

template <class T>
struct LogSumExp {
  T most;  // the maximum so far
  T sum;   // of exp(element - shift(most))

  static __forceinline__ T neutral() { return -infinity<T>(); }
  static __forceinline__ LogSumExp empty() { return {neutral(), 0}; }
  static __forceinline__ T shift(T most) { return isfinite(most) ? most : 0; }

  template <int N, class IndexOf>
  __forceinline__ void add(const Vector<T, N>& elements, IndexOf) {
    T best = fmax(most, as_tree<0, N>([&](int i) { return elements.at[i]; },
                                      [](T left, T right, int) { return at_least(left, right); }));
    sum = sum * exp(most - shift(best)) +
          sum_of<N>([&](int i) { return exp(elements.at[i] - shift(best)); });
    most = best;
  }

  __forceinline__ void merge(const LogSumExp& other) {
    T best = fmax(most, other.most);
    sum = sum * exp(most - shift(best)) + other.sum * exp(other.most - shift(best));
    most = best;
  }

  __forceinline__ T result() const { return log(sum) + shift(most); }

  __forceinline__ void store(const Partials& to, const Row& row, i64 group) const {
    element<T>(to.values, row, group) = most, element<T>(to.extras, row, group) = sum;
  }

  static __forceinline__ LogSumExp load(const Partials& from, const Row& row, i64 group) {
    return {element<T>(from.values, row, group), element<T>(from.extras, row, group)};
  }
};

// The maximum or the minimum. As in NumPy, NaN wins against every number.
template <class T, bool SEEKS_MAX>
struct Extreme {
  T value;

  static __forceinline__ T neutral() { return SEEKS_MAX ? -infinity<T>() : infinity<T>(); }
  static __forceinline__ Extreme empty() { return {neutral()}; }
  static __forceinline__ T better(T a, T b) { return SEEKS_MAX ? at_least(a, b) : at_most(a, b); }

  template <int N>
  static __forceinline__ T best_of(const Vector<T, N>& elements) {
    return as_tree<0, N>([&](int i) { return elements.at[i]; },
                         [](T left, T right, int) { return better(left, right); });
  }

  template <int N, class IndexOf>
  __forceinline__ void add(const Vector<T, N>& elements, IndexOf) {
    merge({best_of(elements)});
  }

  __forceinline__ void merge(const Extreme& other) { value = better(value, other.value); }
  __forceinline__ T result() const { return value; }

  __forceinline__ void store(const Partials& to, const Row& row, i64 group) const {
    element<T>(to.values, row, group) = value;
  }

  static __forceinline__ Extreme load(const Partials& from, const Row& row, i64 group) {
    return {element<T>(from.values, row, group)};
  }
};

// The first column that holds the maximum or the minimum. `Index` is int within one group.
template <class T, bool SEEKS_MAX, class Index>
struct ArgExtreme {
  T value;
  Index index;

  static __forceinline__ T neutral() { return Extreme<T, SEEKS_MAX>::neutral(); }
  static __forceinline__ ArgExtreme empty() { return {neutral(), 0}; }

  __forceinline__ bool loses_to(T other) const {
    return value == value && !(SEEKS_MAX ? other <= value : other >= value);
  }

  // Return the index of the first element that equals `best`. The answer is meaningless if `best`
  // is `neutral()`. Each comparison gives one base-4 digit of a float, whose exponent then locates
  // the first match. FMAs are used because select instructions would compete with the comparisons
  // for one pipe, and a branch for NaN would stop the compiler from interleaving several rows.
  template <int N>
  static __forceinline__ int find(const Vector<T, N>& elements, T best) {
    static_assert(N <= 64);
    auto flipped = [](T x) { return SEEKS_MAX ? -x : x; };
    T bound = best == best ? next_up(flipped(best)) : flipped(-neutral());
    float sum = as_tree<0, N>([&](int i) { return float(!(flipped(elements.at[i]) >= bound)); },
                              [](float high, float low, int places) {
                                return fmaf(high, __int_as_float(127 + 2 * places << 23), low);
                              });
    return N - 1 - ((__float_as_int(sum) >> 23) - 127 >> 1);
  }

  template <int N, class IndexOf>
  __forceinline__ void add(const Vector<T, N>& elements, IndexOf index_of) {
    T best = Extreme<T, SEEKS_MAX>::best_of(elements);
    if (int first = index_of(find(elements, best)); loses_to(best)) value = best, index = first;
  }

  __forceinline__ void merge(const ArgExtreme& other) {
    if (loses_to(other.value) || (!other.loses_to(value) && other.index < index)) *this = other;
  }

  // If the best value is the neutral one, then all elements are equal and index 0 wins.
  __forceinline__ Index result() const { return value == neutral() ? 0 : index; }

  // A stored index is relative to the first column of its group, and `load` makes it absolute.
  __forceinline__ void store(const Partials& to, const Row& row, i64 group) const {
    element<T>(to.values, row, group) = value, element<int>(to.extras, row, group) = index;
  }

  static __forceinline__ ArgExtreme load(const Partials& from, const Row& row, i64 group) {
    return {element<T>(from.values, row, group),
            group * from.width + element<int>(from.extras, row, group)};
  }
};

// Merge the states within each group of `lanes` consecutive lanes. The whole warp must call this.
template <class State>
__forceinline__ void merge_lanes(State& state, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2)
    state.merge(by_words(state, [&](u32 word) { return shuffle_xor(word, distance); }));
}
