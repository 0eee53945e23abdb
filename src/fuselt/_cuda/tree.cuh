// Operations on all of a lane's elements that have a short chain of dependent instructions.

// Combine `leaf(FIRST)` to `leaf(FIRST + N - 1)` as a balanced tree. The third argument of `join`
// is the number of leaves in the right subtree.
template <int FIRST, int N, class Leaf, class Join>
__forceinline__ auto as_tree(Leaf leaf, Join join) {
  if constexpr (N == 1) {
    return leaf(FIRST);
  } else {
    auto left = as_tree<FIRST, N - N / 2>(leaf, join);
    return join(left, as_tree<FIRST + N - N / 2, N / 2>(leaf, join), N / 2);
  }
}

// Return `elements.at[i]` for an `i` that is known only at run time. Plain indexing would move the
// vector from registers to local memory.
template <class T, int N>
__forceinline__ T select(const Vector<T, N>& elements, int i) {
  if constexpr (N == 1) {
    return elements.at[0];
  } else {
    Vector<T, (N + 1) / 2> halved;
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      T even = elements.at[j], odd = elements.at[j + 1 < N ? j + 1 : j];
      halved.at[j / 2] = i & 1 ? odd : even;
    }
    return select(halved, i >> 1);
  }
}
