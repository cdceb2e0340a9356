// Packing of one row for the approximate pass.
// Launcher constant: WORD_TYPE (unsigned short for float16, float or double).
#pragma once
#include "exact_distance.cuh"

struct PackingParams {
  const double* origin;  // (n_features,)
  double packing_scale;
  double absolute_error;
  int is_l1;  // whether norms and errors are L1 rather than L2
  int lanes;  // threads per row, a power of two up to 32; each stores 16 bytes at a time
};

__device__ inline double quantize_value(unsigned short& word, double value) {
  word = float_to_half(fminf(fmaxf((float)value, -HALF_CLAMP_LIMIT), HALF_CLAMP_LIMIT));
  return half_to_float(word);
}

template <typename Real>
__device__ inline double quantize_value(Real& word, double value) {
  word = (Real)fmin(fmax(value, -(double)CLAMP_LIMIT), (double)CLAMP_LIMIT);
  return word;
}

// A group of packing.lanes threads packs X[row] into out[i]. Its first thread updates `maxima`, the
// running maximum norm and error.
__device__ inline void pack_row(const RowView& X, i64 row, const PackingParams& packing,
                                const PackedRows& out, i64 i, float (&maxima)[2]) {
  constexpr int COUNT = 16 / sizeof(WORD_TYPE);
  int lane = threadIdx.x & (packing.lanes - 1);
  int code = packing.is_l1 ? MANHATTAN : EUCLIDEAN;
  double factor = X.code == COSINE ? X.inverse_norms[row] : 1.0;
  double norm = 0;
  double error = 0;
  for (int first = lane * COUNT; first < out.width; first += packing.lanes * COUNT) {
    Vector<WORD_TYPE> words;
#pragma unroll
    for (int j = 0; j < COUNT; j++) {
      int f = first + j;
      double value = f < X.n_features
                         ? (load_value(X, row * X.n_features + f) * factor - packing.origin[f]) *
                               packing.packing_scale
                         : 0.0;
      double quantized = quantize_value(words.elements[j], value);
      norm += compute_term(code, quantized);
      error += compute_term(code, value - quantized);
    }
    *(Vector<WORD_TYPE>*)((WORD_TYPE*)out.words + i * out.width + first) = words;
  }
  norm = group_sum(norm, packing.lanes);
  error = group_sum(error, packing.lanes);
  if (lane) return;
  if (!packing.is_l1) {
    norm = sqrt(norm);
    error = sqrt(error);
  }
  // Centering also rounds in float64. A zero row has no direction under cosine, so its error is
  // infinite.
  error =
      factor == 0 ? infinity() : error * (1 + 0x1p-30) + norm * 0x1p-51 + packing.absolute_error;
  maxima[0] = fmaxf(maxima[0], out.norms[i] = (float)norm);
  maxima[1] = fmaxf(maxima[1], out.errors[i] = round_up_to_float(error));
}

// Warp-collective.
// Needs: out.maxima zeroed before the launch.
__device__ inline void update_global_maxima(const PackedRows& out, const float (&maxima)[2]) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    float max_value = warp_max(maxima[i]);
    if (get_lane_index() == 0) atomic_max(out.maxima + i, max_value);
  }
}
