// Standalone kernels for Hamerly's bounds, for steps that lloyd.cu does not fuse.
#include "bounds.cuh"

// Launch: eight threads per center.
// Needs: *shifts.max_shift zeroed.
extern "C" __global__ void compute_center_shift(RowView centers, RowView previous,
                                                double rdist_to_packed_scale, CenterShifts shifts) {
  for (i64 c = get_thread_index() / 8; c < centers.n_samples; c += get_thread_count() / 8)
    record_shift(centers, previous, c, rdist_to_packed_scale, shifts);
}

// List in `active` the rows whose label the shifted bounds no longer prove.
// Launch: one thread per row.
// Needs: *count zeroed.
// Races: the order of `active` varies, and no result depends on it.
extern "C" __global__ void select_active_rows(HamerlyBounds bounds, int n, CenterShifts shifts,
                                              int* active, int* count) {
  for (i64 i = get_thread_index(); i - get_lane_index() < n; i += get_thread_count()) {
    bool is_active = i < n && update_bounds(bounds, i, load_shifted_bounds(bounds, i, shifts));
    warp_append(active, count, (int)i, is_active);
  }
}
