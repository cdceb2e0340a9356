// Distances, argmin and conversion for CSR rows, in float64. sparse.cuh describes the method.
//
// To compare a row with many rows of Y, a warp reads them from a DenseTile: a range of rows of Y,
// densified and transposed so that the loads are coalesced.
#include "sparse.cuh"

struct DenseTile {
  double* values;  // (n_features, count), scaled
  int first;       // the row of Y in column 0
  int count;
};

__device__ inline double compute_tile_approx_distance(const RowView& X, i64 i,
                                                      const DenseTile& tile, int c,
                                                      RowNormTerms norm_terms) {
  double factor = get_row_scale(X, i);
  double sum = 0;
#pragma unroll 4
  for (i64 entry = X.indptr[i]; entry < X.indptr[i + 1]; entry++)
    sum += compute_cross_term(X.code, load_value(X, entry) * factor,
                              tile.values[(i64)X.indices[entry] * tile.count + c]);
  return sum + (norm_terms.y[tile.first + c] + norm_terms.x[i]);
}

// Chebyshev and Minkowski have no expanded form: infinite norm terms force every pair to be
// refined.
// Launch: one thread per row.
extern "C" __global__ void compute_row_norm_terms(RowView X, double* norm_terms) {
  for (i64 i = get_thread_index(); i < X.n_samples; i += get_thread_count()) {
    double factor = get_row_scale(X, i);
    double norm_term = 0;
#pragma unroll 4
    for (i64 entry = X.indptr[i]; entry < X.indptr[i + 1]; entry++)
      norm_term += compute_term(X.code, load_value(X, entry) * factor);
    norm_terms[i] = X.code >= CHEBYSHEV ? infinity() : factor == 0 ? ZERO_ROW_RDIST / 2 : norm_term;
  }
}

// Launch: one block per column of `tile`.
// Needs: tile.values zeroed.
extern "C" __global__ void fill_dense_tile(RowView Y, DenseTile tile) {
  for (i64 c = blockIdx.x; c < tile.count; c += gridDim.x) {
    i64 j = tile.first + c;
    for (i64 entry = Y.indptr[j] + threadIdx.x; entry < Y.indptr[j + 1]; entry += blockDim.x)
      tile.values[(i64)Y.indices[entry] * tile.count + c] =
          load_value(Y, entry) * get_row_scale(Y, j);
  }
}

// Fused distance and argmin, launched once per tile of Y. The rdist of the best row so far is in
// [best_low, best_high], and no other is below `lower`; `state` (n_samples, 3) carries these three
// values between launches. `active` lists `*active_count` rows; null means all rows.
// Launch: one warp per row.
extern "C" __global__ void assign_sparse_rows(RowView X, RowView Y, DenseTile tile,
                                              RowNormTerms norm_terms, const int* active,
                                              const int* active_count, double rdist_to_packed_scale,
                                              double* state, HamerlyBounds bounds) {
  const double INFINITE = infinity();
  int count = active ? *active_count : X.n_samples;
  int lane = get_lane_index();
  for (i64 position = get_thread_index() / 32; position < count;
       position += get_thread_count() / 32) {
    i64 i = active ? active[position] : position;
    int best_row = tile.first ? bounds.labels[i] : -1;
    double best_low = INFINITE;
    double best_high = INFINITE;
    double lower = INFINITE;
    if (tile.first) {
      best_low = state[3 * i];
      best_high = state[3 * i + 1];
      lower = state[3 * i + 2];
    }
    for (int first = 0; first < tile.count; first += 32) {
      bool is_valid = first + lane < tile.count;
      int j = tile.first + first + lane;
      double low = INFINITE;
      double high = INFINITE;
      if (is_valid) {
        double approx_distance = compute_tile_approx_distance(X, i, tile, first + lane, norm_terms);
        double error = bound_approx_error(X, i, Y, j, norm_terms);
        low = error < INFINITE ? approx_distance - error : 0.0;
        high = approx_distance + error;
      }
      double threshold = fmin(warp_min(high), best_high);
      bool is_candidate = is_valid && low <= threshold;
      bool is_best_candidate = best_row >= 0 && best_low <= threshold;
      if (__popc(__ballot_sync(FULL_WARP_MASK, is_candidate)) + is_best_candidate > 1) {
        if (is_candidate) low = high = compute_sparse_exact_rdist(X, i, Y, j);
        if (is_best_candidate && best_low != best_high)
          best_low = best_high = compute_sparse_exact_rdist(X, i, Y, best_row);
        threshold = fmin(warp_min(high), best_high);
        is_candidate = is_candidate && low <= threshold;
        is_best_candidate = is_best_candidate && best_low <= threshold;
      }
      // The lowest lane wins a tie.
      int best_lane =
          is_best_candidate ? -1 : __ffs(__ballot_sync(FULL_WARP_MASK, is_candidate)) - 1;
      lower = fmin(lower, lane == best_lane ? best_low : low);
      if (best_lane >= 0) {
        best_row = tile.first + first + best_lane;
        best_low = __shfl_sync(FULL_WARP_MASK, low, best_lane);
        best_high = __shfl_sync(FULL_WARP_MASK, high, best_lane);
      }
    }
    lower = warp_min(lower);
    if (lane) continue;
    state[3 * i] = best_low;
    state[3 * i + 1] = best_high;
    state[3 * i + 2] = lower;
    if (X.code <= COSINE) {
      best_high = sqrt(best_high);
      lower = sqrt(fmax(lower, 0.0));
    }
    bounds.labels[i] = best_row;
    bounds.upper[i] = round_up_to_float(best_high * rdist_to_packed_scale);
    bounds.lower[i] = fmin(lower * rdist_to_packed_scale * (1 - 0x1p-20), 0x1p100);
  }
}

// `out` is (X.n_samples, Y.n_samples), and float64 if X or Y is.
// Launch: one thread per pair of a row of X and a column of `tile`.
extern "C" __global__ void compute_sparse_pairwise_distances(RowView X, RowView Y, DenseTile tile,
                                                             RowNormTerms norm_terms,
                                                             DistanceEpilogue epilogue, void* out) {
  for (i64 pair = get_thread_index(); pair < (i64)X.n_samples * tile.count;
       pair += get_thread_count()) {
    i64 i = pair / tile.count;
    i64 c = pair % tile.count;
    i64 j = tile.first + c;
    double rdist = refine_if_inaccurate(X, i, Y, j, norm_terms,
                                        compute_tile_approx_distance(X, i, tile, c, norm_terms));
    store_value(out, X.type == FLOAT64 ? X : Y, i * Y.n_samples + j,
                apply_epilogue(rdist, X.scale, epilogue));
  }
}

// Launch: one thread per row.
extern "C" __global__ void compute_sparse_assigned_rdists(RowView X, RowView Y,
                                                          RowNormTerms norm_terms,
                                                          const int* labels, double* out) {
  for (i64 i = get_thread_index(); i < X.n_samples; i += get_thread_count())
    out[i] = compute_sparse_rdist(X, i, Y, labels[i], norm_terms);
}

// Convert dense rows to CSR in two launches. If `columns` is null, count the nonzeros of each
// segment into offsets[segment]; otherwise write them starting at offsets[segment].
// Launch: one warp per segment of `segment_length` columns of one row.
extern "C" __global__ void dense_to_csr(RowView X, int segments_per_row, int segment_length,
                                        i64* offsets, int* columns, void* values) {
  for (i64 segment = get_thread_index() / 32; segment < (i64)X.n_samples * segments_per_row;
       segment += get_thread_count() / 32) {
    i64 row = segment / segments_per_row;
    i64 start = segment % segments_per_row * segment_length;
    i64 stop = min(start + segment_length, (i64)X.n_features);
    i64 entry = columns ? offsets[segment] : 0;
    for (i64 f = start + get_lane_index(); f - get_lane_index() < stop; f += 32) {
      double value = f < stop ? load_value(X, row * X.n_features + f) : 0.0;
      unsigned nonzero_mask = __ballot_sync(FULL_WARP_MASK, value != 0);
      if (columns && value != 0) {
        columns[entry + count_lower_lanes(nonzero_mask)] = f;
        store_value(values, X, entry + count_lower_lanes(nonzero_mask), value);
      }
      entry += __popc(nonzero_mask);
    }
    if (!columns && get_lane_index() == 0) offsets[segment] = entry;
  }
}

// The exact rdist of each pair (rows[i], columns[i]), dense or sparse.
// Launch: one thread per pair.
extern "C" __global__ void compute_paired_rdists(RowView X, const int* rows, RowView Y,
                                                 const int* columns, i64 count, double* out) {
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    i64 i = rows[index];
    i64 j = columns[index];
    out[index] = X.indptr                    ? compute_sparse_exact_rdist(X, i, Y, j)
                 : is_squared_metric(X.code) ? compute_exact_rdist<L2_UNEXPANDED>(X, i, Y, j)
                 : X.code == MANHATTAN       ? compute_exact_rdist<L1>(X, i, Y, j)
                                             : compute_exact_rdist<LINF>(X, i, Y, j);
  }
}
