// Construction and coarsening of weighted graphs.
// Launch: one thread per segment or row.
#include "common.cuh"

extern "C" __global__ void sum_segments(const double* values, const i64* offsets, i64 segment_count,
                                        double* sums) {
  for (i64 segment = get_thread_index(); segment < segment_count; segment += get_thread_count()) {
    double total = 0;
    for (i64 i = offsets[segment], end = offsets[segment + 1]; i < end; i++) total += values[i];
    sums[segment] = total;
  }
}

// For each of `rows`, the neighbor of maximum rank, then maximum weight, among those whose edge has
// at least `min_weight_fraction` of the row's maximum weight; the row itself if there is none.
extern "C" __global__ void find_max_rank_neighbors(const double* weights, const int* neighbors,
                                                   const i64* indptr, const int* rows, int count,
                                                   const i64* ranks, double min_weight_fraction,
                                                   int* out) {
  for (i64 i = get_thread_index(); i < count; i += get_thread_count()) {
    int best = rows[i];
    i64 first = indptr[best];
    i64 end = indptr[best + 1];
    i64 best_rank = -1;
    double max_weight = 0;
    double best_weight = 0;
    for (i64 entry = first; entry < end; entry++) max_weight = fmax(max_weight, weights[entry]);
    for (i64 entry = first; entry < end; entry++) {
      double weight = weights[entry];
      i64 rank = ranks[neighbors[entry]];
      bool is_better = rank > best_rank || (rank == best_rank && weight > best_weight);
      if (is_better && weight >= min_weight_fraction * max_weight) {
        best = neighbors[entry];
        best_rank = rank;
        best_weight = weight;
      }
    }
    out[i] = best;
  }
}
