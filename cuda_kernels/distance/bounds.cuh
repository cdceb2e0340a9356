// The update of Hamerly's bounds between Lloyd steps.
#pragma once
#include "exact_distance.cuh"

// Upper bounds on the center shifts, in packed units.
struct CenterShifts {
  float* by_center;  // (n_clusters,)
  float* max_shift;  // null if the rows have no bounds yet
};

// Eight adjacent threads call this for center c.
// Needs: *shifts.max_shift zeroed.
__device__ inline void record_shift(const RowView& centers, const RowView& previous, i64 c,
                                    double rdist_to_packed_scale, const CenterShifts& shifts) {
  double rdist = compute_rdist_vectorized<8>(centers, c, previous, c);
  float length = round_up_to_float((is_squared_metric(centers.code) ? sqrt(rdist) : rdist) *
                                   rdist_to_packed_scale);
  if (threadIdx.x % 8 == 0) atomic_max(shifts.max_shift, shifts.by_center[c] = length);
}

struct RowBounds {
  float upper;
  float lower;
  __device__ bool proves_label() const { return upper < lower; }
};

__device__ inline RowBounds load_shifted_bounds(const HamerlyBounds& bounds, i64 row,
                                                const CenterShifts& shifts) {
  return {(bounds.upper[row] + shifts.by_center[bounds.labels[row]]) * ROUND_UP,
          (bounds.lower[row] - *shifts.max_shift) * ROUND_DOWN};
}

// Store `shifted` if it still proves the row's label. Return whether the row must be reassigned.
__device__ inline bool update_bounds(const HamerlyBounds& bounds, i64 row, RowBounds shifted) {
  if (!shifted.proves_label()) return true;
  bounds.upper[row] = shifted.upper;
  bounds.lower[row] = shifted.lower;
  return false;
}
