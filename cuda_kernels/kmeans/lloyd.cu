// The last of a Lloyd step's three launches, after assign_rows and update_cluster_sums.
// Launcher constant: WORD_TYPE.
#include "bounds.cuh"
#include "means.cuh"
#include "norms.cuh"
#include "pack.cuh"
#include "steps.cuh"

// Copy `centers` to `previous`, replace them by the means, and compute the inputs of the next step:
// inverse norms, shifts, packed rows and its StepRecord.
// Launch: one block per cluster.
extern "C" __global__ void update_centers(FixedPointSums sums, RowView centers, RowView previous,
                                          PackingParams packing, PackedRows packed,
                                          double rdist_to_packed_scale, float* center_shifts,
                                          double* iteration_stats, double tolerance, Step step) {
  if (is_skipped(step)) return;
  StepRecord& record = get_record(step, 1);
  if (get_thread_index() == 0) {
    get_record(step, 2) = {};
    get_completed_count(step) = step.index + 1;
  }
  packed.maxima = record.packed_maxima;
  float maxima[2] = {};
  for (i64 c = blockIdx.x; c < sums.n_clusters; c += gridDim.x) {
    for (i64 index = c * centers.n_features + threadIdx.x; index < (c + 1) * centers.n_features;
         index += blockDim.x)
      store_value((void*)previous.data, centers, index, load_value(centers, index));
    compute_mean(sums, previous, c, nullptr, (void*)centers.data, iteration_stats);
    if (threadIdx.x >= 32) continue;
    if (centers.code == COSINE) {
      double inverse_norm = compute_inverse_norm(centers, c);
      if (threadIdx.x == 0) {
        ((double*)previous.inverse_norms)[c] = centers.inverse_norms[c];
        ((double*)centers.inverse_norms)[c] = inverse_norm;
      }
      __syncwarp();
    }
    if (threadIdx.x < 8)
      record_shift(centers, previous, c, rdist_to_packed_scale, {center_shifts, &record.max_shift});
    if (threadIdx.x < packing.lanes) pack_row(centers, c, packing, packed, c, maxima);
    if (threadIdx.x) continue;
    if (iteration_stats[c] == 0) atomicMax(&record.has_empty_cluster, 1);
    if (double shift = iteration_stats[sums.n_clusters + c])
      atomicAdd(&record.squared_shift, (u64)(fmin(shift / tolerance, 2.0) * TOLERANCE_UNIT));
  }
  if (threadIdx.x < 32) update_global_maxima(packed, maxima);
}
