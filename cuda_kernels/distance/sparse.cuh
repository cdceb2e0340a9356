// Distances between CSR rows, in float64.
//
// The approximate rdist of two rows is the sum of their norm terms (each row's rdist to the zero
// row) and of a cross term for each shared column. After cancellation or a near tie, the exact
// rdist is computed by merging the two rows.
#pragma once
#include "exact_distance.cuh"

struct RowNormTerms {
  const double* x;
  const double* y;
};

// Merges the sorted indices of both rows. Columns that are zero in both contribute nothing.
__device__ __noinline__ double compute_sparse_exact_rdist(RowView X, i64 i, RowView Y, i64 j) {
  double x_factor = get_row_scale(X, i);
  double y_factor = get_row_scale(Y, j);
  if (x_factor == 0 || y_factor == 0) return ZERO_ROW_RDIST;
  return reduce_differences(X.code, X.p, [&](auto visit) {
    i64 a = X.indptr[i];
    i64 a_stop = X.indptr[i + 1];
    i64 b = Y.indptr[j];
    i64 b_stop = Y.indptr[j + 1];
    while (a < a_stop || b < b_stop) {
      int x_column = a < a_stop ? X.indices[a] : X.n_features;
      int y_column = b < b_stop ? Y.indices[b] : X.n_features;
      double x = x_column <= y_column ? load_value(X, a++) * x_factor : 0.0;
      double y = y_column <= x_column ? load_value(Y, b++) * y_factor : 0.0;
      visit(x - y);
    }
  });
}

__device__ inline double compute_cross_term(int code, double x, double y) {
  return code == MANHATTAN ? fabs(x - y) - fabs(x) - fabs(y) : y * (-2 * x);
}

__device__ inline i64 count_entries(const RowView& X, i64 i) {
  return X.indptr[i + 1] - X.indptr[i];
}

// An upper bound on the difference between the approximate and the exact rdist.
__device__ inline double bound_approx_error(const RowView& X, i64 i, const RowView& Y, i64 j,
                                            RowNormTerms norm_terms) {
  return (norm_terms.x[i] + norm_terms.y[j]) * (count_entries(X, i) + count_entries(Y, j) + 8) *
         0x1p-50;
}

__device__ inline double refine_if_inaccurate(const RowView& X, i64 i, const RowView& Y, i64 j,
                                              RowNormTerms norm_terms, double approx_distance) {
  return approx_distance > 1e9 * bound_approx_error(X, i, Y, j, norm_terms)
             ? approx_distance
             : compute_sparse_exact_rdist(X, i, Y, j);
}

// The rdist of one pair, by binary search for the shorter row's indices in the longer row.
__device__ inline double compute_sparse_rdist(const RowView& X, i64 i, const RowView& Y, i64 j,
                                              RowNormTerms norm_terms) {
  bool is_x_shorter = count_entries(X, i) <= count_entries(Y, j);
  const int* shorter = is_x_shorter ? X.indices : Y.indices;
  const int* longer = is_x_shorter ? Y.indices : X.indices;
  i64 a = is_x_shorter ? X.indptr[i] : Y.indptr[j];
  i64 a_stop = is_x_shorter ? X.indptr[i + 1] : Y.indptr[j + 1];
  i64 b = is_x_shorter ? Y.indptr[j] : X.indptr[i];
  i64 b_stop = is_x_shorter ? Y.indptr[j + 1] : X.indptr[i + 1];
  double x_factor = get_row_scale(X, i);
  double y_factor = get_row_scale(Y, j);
  double sum = 0;
  for (; a < a_stop; a++) {
    for (i64 high = b_stop; b < high;) {
      i64 middle = (b + high) / 2;
      if (longer[middle] < shorter[a])
        b = middle + 1;
      else
        high = middle;
    }
    if (b < b_stop && longer[b] == shorter[a])
      sum += compute_cross_term(X.code, load_value(X, is_x_shorter ? a : b) * x_factor,
                                load_value(Y, is_x_shorter ? b : a) * y_factor);
  }
  return refine_if_inaccurate(X, i, Y, j, norm_terms, sum + (norm_terms.y[j] + norm_terms.x[i]));
}
