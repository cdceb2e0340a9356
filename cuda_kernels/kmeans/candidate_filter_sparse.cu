// The filter step of k-means++ for CSR rows (see initialization.cuh).
#include "sparse.cuh"
#include "initialization.cuh"

// Launch: one warp per word of pool.masks.
extern "C" __global__ void filter_candidates_sparse(RowView X, RowNormTerms norm_terms,
                                                    KMeansPlusPlusState seeds, CandidatePool pool) {
  i64 padded_row_count = 32ll * pool.word_count;
  for (i64 pair = get_thread_index(); pair < pool.size * padded_row_count;
       pair += get_thread_count()) {
    i64 slot = pair / padded_row_count;
    i64 row = pair % padded_row_count;
    bool is_closer = row < X.n_samples &&
                     record_if_closer(seeds, pool, slot, row,
                                      compute_sparse_rdist(X, pool.rows[slot], X, row, norm_terms));
    store_mask_word(pool, slot, row, is_closer);
  }
}
