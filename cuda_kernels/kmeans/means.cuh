// One cluster's mean from its fixed-point sums.
#pragma once
#include "exact_distance.cuh"
#include "cluster_sums.cuh"

// One sum, correctly rounded to float64. Propagates the carries in place.
__device__ inline double round_to_double(const FixedPointSums& sums, i64* limbs) {
  auto get_limb = [&](int limb) -> i64& { return limbs[(i64)limb * sums.pitch]; };
  i64 base = 1ll << sums.limb_bits;
  i64 max_high = 1ll << (58 - sums.limb_bits);
  i64 high = get_limb(0);
  for (int limb = 1; limb < sums.limb_count; limb++) {
    get_limb(limb - 1) = high & (base - 1);
    high = get_limb(limb) + (high >> sums.limb_bits);
  }
  get_limb(sums.limb_count - 1) = high;
  // Keep the two leading limbs. Lower limbs can only break a tie, so they set a sticky bit.
  i64 low = get_limb(sums.limb_count - 2);
  double unit = sums.limb_units[sums.limb_count - 2];
  for (int limb = sums.limb_count - 3; limb >= 0; limb--) {
    if (-max_high < high && high < max_high) {
      high = high * base + low;
      low = get_limb(limb);
      unit = sums.limb_units[limb];
    } else {
      low |= get_limb(limb) != 0;
    }
  }
  if (-(1ll << 53) < high && high < 1ll << 53) return ((double)high * base + (double)low) * unit;
  i64 leading = high * 4 | low >> (sums.limb_bits - 2) | ((low & (base / 4 - 1)) != 0);
  return (double)leading * (base / 4) * unit;
}

// Block-collective; out[c] is readable on return. Thread 0 writes `iteration_stats`.
// `compute_cluster_means` in gpucluster/backend/protocols/kmeans.py defines the arguments.
__device__ inline void compute_mean(const FixedPointSums& sums, const RowView& centers, i64 c,
                                    const double* prior_weights, void* out,
                                    double* iteration_stats) {
  __shared__ double shared_weight;
  __shared__ bool changed;
  int d = centers.n_features;
  double scale = centers.scale;
  i64* limbs = sums.limbs + c * sums.limb_count * sums.pitch;
  if (threadIdx.x == 0) {
    changed = sums.changed[c];
    sums.changed[c] = 0;
    shared_weight =
        changed ? iteration_stats[c] = round_to_double(sums, limbs + d) / sums.weight_scale : 0.0;
  }
  __syncthreads();
  double cluster_weight = shared_weight;
  double prior_weight = prior_weights ? prior_weights[c] : 0.0;
  bool resets_sums = prior_weights && changed;
  for (int f = threadIdx.x; f < d; f += blockDim.x) {
    double value = load_value(centers, c * d + f);
    if (cluster_weight != 0)
      value = (round_to_double(sums, limbs + f) + value * scale * prior_weight) /
              (cluster_weight + prior_weight) * (1 / scale);
    store_value(out, centers, c * d + f, value);
  }
  __syncthreads();
  for (i64 element = threadIdx.x; resets_sums && element < (i64)sums.limb_count * sums.pitch;
       element += blockDim.x)
    limbs[element] = 0;
  if (threadIdx.x < 8) {  // in the CPU's order, since the shift decides convergence
    RowView new_centers = centers;
    new_centers.data = out;
    new_centers.type = min(centers.type, FLOAT32);
    double shift = 0;
    for (int f = (d & -8) + threadIdx.x; cluster_weight != 0 && f >= 0; f -= 8) {
      if (f >= d) continue;
      double difference =
          load_value(new_centers, c * d + f) * scale - load_value(centers, c * d + f) * scale;
      shift += difference * difference;
    }
    shift = group_sum(shift, 8);
    if (threadIdx.x == 0) iteration_stats[sums.n_clusters + c] = shift;
  }
}
