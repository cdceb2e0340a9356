// Batched Minkowski distance matrices. The tile has no distance operation for general powers.
#include "exact_distance.cuh"

// Elements [begin, end) of out[batch][i][j]. X and Y hold `batch_count` batches of equal size.
// Launch: one thread per element.
extern "C" __global__ void compute_minkowski_distances(RowView X, RowView Y, int batch_count,
                                                       i64 begin, i64 end, double* out) {
  int n = X.n_samples / batch_count;
  int m = Y.n_samples / batch_count;
  for (i64 pair = begin + get_thread_index(); pair < end; pair += get_thread_count()) {
    int i = pair / m;
    int j = i / n * m + (pair - (i64)i * m);
    out[pair] = compute_exact_rdist<LINF>(X, i, Y, j) / X.scale;
  }
}
