// All that follows the product: out = activate(alpha * scales * product + beta * c + bias) +
// residual.
//
// Types: Sum, in which it is computed; Result; CType, BiasType and ResidualType, which are rounded
// to Result first. Constants: GATED, SCALED, and a HAS_ for each term that may be present.

struct Epilogue {
  Extent extent;  // of `out`; a gated product has twice the columns
  Matrix out, c, bias, residual, row_scale, column_scale;
  Scalar alpha, beta;
  double slope;

  template <class T, int N>
  __forceinline__ Pack<Sum, N> addend(const Matrix& matrix, const Row& row, i64 column,
                                      i64 columns) const {
    return convert_all<Sum>(convert_all<Result>(read<T, N>(matrix, row, column, columns)));
  }

  // Return what goes into the activation, for the columns from `column` of the product.
  template <class Product, int N>
  __forceinline__ Pack<Sum, N> total(const Row& row, i64 column,
                                     const Pack<Product, N>& product) const {
    i64 columns = extent.columns * (GATED ? 2 : 1);
    Pack<Sum, N> sum = convert_all<Sum>(product);
    if constexpr (SCALED) {
      Sum scale = convert<Sum>(row_scale.data ? row_scale.at<float>(row, 0) : 1.0f);
      auto scales = convert_all<Sum>(read<float, N>(column_scale, row, column, columns));
#pragma unroll
      for (int i = 0; i < N; ++i) sum.at[i] = sum.at[i] * scale * scales.at[i];
    }
    if (HAS_ALPHA && (alpha.real != 1 || alpha.imag != 0)) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum.at[i] = sum.at[i] * alpha.as<Sum>();
    }
    if (HAS_C && c.data) {
      auto terms = addend<CType, N>(c, row, column, columns);
#pragma unroll
      for (int i = 0; i < N; ++i) sum.at[i] = sum.at[i] + terms.at[i] * beta.as<Sum>();
    }
    if (HAS_BIAS && bias.data) {
      auto terms = addend<BiasType, N>(bias, row, column, columns);
#pragma unroll
      for (int i = 0; i < N; ++i) sum.at[i] = sum.at[i] + terms.at[i];
    }
    return sum;
  }

  // `partner` is the product's second half, and is used by gated activations only.
  template <class Product, int N>
  __forceinline__ void finish(const Row& row, i64 column, const Pack<Product, N>& product,
                              const Pack<Product, N>& partner) const {
    Pack<Sum, N> values = total(row, column, product);
    Sum leak = convert<Sum>(slope);
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = activate(values.at[i], leak);
    if constexpr (GATED) {
      auto factors = total(row, column + extent.columns, partner);
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = values.at[i] * factors.at[i];
    }
    if (HAS_RESIDUAL && residual.data) {
      auto terms = addend<ResidualType, N>(residual, row, column, extent.columns);
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = values.at[i] + terms.at[i];
    }
    write(out, row, column, extent.columns, convert_all<Result>(values));
  }
};
