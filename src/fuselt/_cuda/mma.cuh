// Wrappers for mma.sync, which accumulates a 16 x 8 tile per warp on tensor cores (compute
// capability 8.0 and later).
//
// Lane 4 * g + t holds the accumulators of columns 2 * t and 2 * t + 1. `upper` points to the two
// in row g, and `lower` to the two in row g + 8.

#include "warp.cuh"

// Return a lane's i-th row and its j-th column, where such tiles are laid side by side. wgmma has
// the same layout in each warp.
__forceinline__ int accumulator_row(int i) { return 8 * i + lane() / 4; }
__forceinline__ int accumulator_column(int j) { return j / 2 * 8 + lane() % 4 * 2 + j % 2; }

// Load four 8 x 8 matrices of 16-bit elements from shared memory, as operands. Each lane passes the
// address of one row: lanes 0 to 7 for the first matrix, and so on.
template <bool TRANSPOSES>
__forceinline__ Vector<u32, 4> load_matrices(u32 address) {
  Vector<u32, 4> words;
#define LDMATRIX(order)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0,%1,%2,%3}, [%4];"     \
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) \
               : "r"(address))
  if constexpr (TRANSPOSES) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
  return words;
}

// m16n8k16 for float16 or bfloat16. Each word of `a`, `b0` and `b1` packs two elements, in the
// fragment layout that PTX specifies.
template <class T>
__forceinline__ void mma(float* upper, float* lower, const Vector<unsigned, 4>& a, unsigned b0,
                         unsigned b1) {
#define MMA(shape_and_types)                                                                       \
  asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                             \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (__CUDA_ARCH__ < 800) __trap();  // the planner never selects this before 8.0
  else if constexpr (same<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
#undef MMA
}

// m16n8k4 for float64, with IEEE arithmetic. Lane 4 * g + t passes the element at k = t from rows g
// and g + 8 of A, and from column g of B.
__forceinline__ void mma(double* upper, double* lower, double a_upper, double a_lower, double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
      : "d"(a_upper), "d"(a_lower), "d"(b));
#elif __CUDA_ARCH__ >= 800
  auto eight_rows = [b](double* sums, double a) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sums[0]), "+d"(sums[1])
        : "d"(a), "d"(b));
  };
  eight_rows(upper, a_upper);
  eight_rows(lower, a_lower);
#else
  __trap();
#endif
}
