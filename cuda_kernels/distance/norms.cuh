// Inverse row norms, for the cosine metric.
#pragma once
#include "exact_distance.cuh"

// 1 / sqrt(sum_squares(1)). A sum near underflow or overflow is recomputed as
// `sum_squares(rescale)`. If the inverse overflows, the result is 0, as for a zero row.
template <typename SumSquares>
__device__ inline double compute_safe_inverse_norm(SumSquares sum_squares) {
  double squares = sum_squares(1.0);
  double rescale = squares < 0x1p-900 ? 0x1p600 : squares > 0x1p900 ? 0x1p-600 : 1.0;
  double inverse = rescale / sqrt(rescale == 1 ? squares : sum_squares(rescale));
  return inverse < infinity() ? inverse : 0.0;
}

// Eight adjacent threads call this for dense row i.
__device__ inline double compute_inverse_norm(const RowView& X, i64 i) {
  return compute_safe_inverse_norm([&](double rescale) {
    return sum_in_cpu_order<8>(X.n_features, [&](int f) {
      return compute_term(COSINE, load_value(X, i * X.n_features + f) * rescale);
    });
  });
}
