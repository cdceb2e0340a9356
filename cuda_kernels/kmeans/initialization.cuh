// One round of greedy k-means++ (`run_kmeans_plusplus_rounds` in
// gpucluster/backend/protocols/kmeans.py).
//
// One block samples a pool of candidates (initialization.cu). The whole device then finds the rows
// whose cost each candidate would lower (candidate_filter.cu, candidate_filter_sparse.cu), and one
// block selects the best candidates.
#pragma once
#include "common.cuh"

struct KMeansPlusPlusState {
  const double* weights;  // (n_samples,)
  double* costs;          // (n_samples,) to the nearest selected seed
  i64* rows;              // (n_clusters,)
  i64* count;             // the number of selected seeds
  int n_samples;
  int n_clusters;
  int n_local_trials;
};

struct CandidatePool {
  int* rows;                  // (size,) the candidates
  double* costs;              // (size,) their costs when sampled
  double* fixed_point_scale;  // converts weighted costs to integers
  unsigned* masks;            // (size, word_count) one bit per row whose cost the candidate lowers
  double* new_costs;          // (size, n_samples) valid only where the mask bit is set
  int size;
  int word_count;
};

// Store `cost` if it is below the row's current cost, and return whether it is.
__device__ inline bool record_if_closer(const KMeansPlusPlusState& seeds, const CandidatePool& pool,
                                        i64 slot, int row, double cost) {
  if (!(cost < seeds.costs[row])) return false;
  pool.new_costs[slot * seeds.n_samples + row] = cost;
  return true;
}

// Warp-collective, over 32 consecutive rows.
__device__ inline void store_mask_word(const CandidatePool& pool, i64 slot, i64 row,
                                       bool is_closer) {
  unsigned word = __ballot_sync(FULL_WARP_MASK, is_closer);
  if (get_lane_index() == 0 && row / 32 < pool.word_count)
    pool.masks[slot * pool.word_count + row / 32] = word;
}
