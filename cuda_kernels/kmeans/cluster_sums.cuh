// The fixed-point accumulator of cluster sums. gpucluster/backend/protocols/fixed_point.py defines
// the layout.
#pragma once
#include "common.cuh"

struct FixedPointSums {
  i64* limbs;                // (n_clusters, limb_count, pitch); column n_features is the weight
  const double* limb_units;  // (limb_count,) the value of 1 in each limb
  int* changed;              // (n_clusters,)
  int n_clusters;
  int limb_count;
  int pitch;
  int limb_bits;
  double weight_scale;
};
