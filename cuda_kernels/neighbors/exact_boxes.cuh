// One query against float64 boxes and leaves, where float32 coordinates cannot resolve the rows.
// gpucluster/backend/local_origins.py defines exact coordinates and regions.
//
// A box's rdist uses the operations of the exact distance in the same order, and rounding is
// monotonic. It therefore bounds each row's rdist with no margin, and even ties are pruned.
#pragma once
#include "exact_distance.cuh"
#include "tree.cuh"

// Rows are in tree order, padded to whole leaves. A box holds the coordinates' minima and negated
// maxima, the minimum row index, and the region's minimum and negated maximum.
struct ExactTables {
  const double* queries;     // (n_queries, n_features)
  const double* rows;        // (n_samples, n_features)
  const double* boxes;       // (2 * leaf_count, 2 * n_features + 3)
  const int* query_regions;  // null: one origin, and a node must pass both box tests
  int n_features;
  double padding;  // the relative error of the coordinates
};

// The masks of a leaf's columns within the outer rdist and within the inner rdist.
struct ExactColumns {
  unsigned candidates;
  unsigned contained;
};

struct ExactQuery {
  static constexpr double CHORD_ERROR = 0x1p-47;  // of haversine's formula against unit vectors
  static constexpr double NEAR_ZERO_ROW_RDIST = 1.99;  // a zero row's coordinates give 2, rounded

  const ExactTables& tables;
  const RowView& metric;
  const double* values;
  int region = -1;
  int tie_row = SENTINEL;  // at outer_rdist, only rows up to this index are included
  double outer_rdist = infinity();
  double inner_rdist = -1;

  __device__ ExactQuery(const ExactTables& tables, const RowView& metric, i64 position)
      : tables(tables), metric(metric) {
    if (!FLOAT64_BOXES) return;
    values = tables.queries + position * tables.n_features;
    if (tables.query_regions) region = tables.query_regions[position];
  }

  __device__ void set_outer_rdist(double rdist) {
    if (metric.code == HAVERSINE) {
      double length = sqrt(rdist) * (1 + 0x1p-40) + CHORD_ERROR;
      rdist = length * length;
    }
    if (metric.code == COSINE && rdist > NEAR_ZERO_ROW_RDIST) rdist *= 1 + 0x1p-20;
    outer_rdist = rdist;
    tie_row = SENTINEL;
  }

  __device__ void set_inner_rdist(double rdist) {
    if (metric.code == HAVERSINE) {
      double length = sqrt(rdist) * (1 - 0x1p-40) - CHORD_ERROR;
      rdist = length * fabs(length);
    }
    if (metric.code == COSINE && rdist > NEAR_ZERO_ROW_RDIST) rdist *= 1 - 0x1p-20;
    inner_rdist = metric.code == COSINE && values[tables.n_features - 1] ? -1 : rdist;
  }

  // Whether this query and all rows of `node` are packed relative to the same local origin.
  __device__ bool shares_region(unsigned node) const {
    const double* fields = get_box(node) + 2 * tables.n_features;
    return region >= 0 && fields[1] == region && fields[2] == -region;
  }

  __device__ double get_min_row(unsigned node) const {
    return get_box(node)[2 * tables.n_features];
  }

  __device__ bool is_within(double rdist, double row) const {
    return rdist < outer_rdist || (rdist == outer_rdist && row <= tie_row);
  }

  // A lower bound on the rdist to the rows of `node`. A p-norm needs a margin unless all rows tie.
  __device__ double compute_lower_bound(unsigned node) const {
    if (get_min_row(node) == infinity()) return infinity();
    double rdist = compute_corner_rdist(node, false);
    if (!is_minkowski() || rdist == 0 || rdist == compute_corner_rdist(node, true)) return rdist;
    return rdist * (1 - get_minkowski_margin());
  }

  __device__ bool contains(unsigned node) const {
    double growth = is_minkowski() ? 1 + get_minkowski_margin() : 1;
    return inner_rdist >= 0 && compute_corner_rdist(node, true) * growth <= inner_rdist;
  }

  __device__ ExactColumns classify_leaf_rows(int first, int count, const int* order) const {
    ExactColumns columns = {0, 0};
#pragma unroll 1
    for (int column = 0; column < count; column++) {
      const double* row = tables.rows + (i64)(first + column) * tables.n_features;
      double rdist = reduce_padded_differences([&](int j) { return fabs(values[j] - row[j]); });
      columns.candidates |= (unsigned)is_within(rdist, order[first + column]) << column;
      columns.contained |= (unsigned)(rdist <= inner_rdist) << column;
    }
    return columns;
  }

 private:
  __device__ const double* get_box(unsigned node) const {
    return tables.boxes + (i64)node * (2 * tables.n_features + 3);
  }

  __device__ bool is_minkowski() const { return DISTANCE_OP == LINF && metric.code == MINKOWSKI; }

  __device__ double get_minkowski_margin() const {
    return (tables.n_features + 16) * 0x1p-50 * (1 + 1 / metric.p);
  }

  // The rdist of the differences `get_difference(j)`, each reduced by its padding and clamped at 0.
  template <typename GetDifference>
  __device__ double reduce_padded_differences(GetDifference get_difference) const {
    int code = IS_SQUARED ? EUCLIDEAN : DISTANCE_OP == L1 ? MANHATTAN : CHEBYSHEV;
    return reduce_differences(is_minkowski() ? MINKOWSKI : code, metric.p, [&](auto visit) {
#pragma unroll 1
      for (int j = 0; j < tables.n_features; j++)
        visit(fmax(get_difference(j) - fabs(values[j]) * tables.padding, 0.0));
    });
  }

  // The rdist to a box's nearest point, or to its farthest corner.
  __device__ double compute_corner_rdist(unsigned node, bool is_farthest) const {
    const double* box = get_box(node);
    return reduce_padded_differences([&](int j) {
      double below = box[j] - values[j];
      double above = values[j] + box[tables.n_features + j];
      return is_farthest ? -fmin(below, above) : fmax(below, above);
    });
  }
};
