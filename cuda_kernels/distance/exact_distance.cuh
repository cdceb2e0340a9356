// The exact reduced distance (rdist) between two dense rows in float64, which defines each metric.
#pragma once
#include "packed.cuh"

constexpr double ZERO_ROW_RDIST = 2.0;  // the squared chord of a right angle

// Whether the metric's rdist is the square of a length.
__device__ inline bool is_squared_metric(int code) { return code <= HAVERSINE; }

// A matrix and its metric. Kernels that stream a matrix overwrite `type` with INPUT_DTYPE, which
// removes the branches from their loads.
struct RowView {
  const void* data;             // (n_samples, n_features), or the stored entries of CSR
  const int* indices;           // CSR only
  const i64* indptr;            // CSR only
  const double* inverse_norms;  // (n_samples,), cosine only
  int n_samples;
  int n_features;
  int type;
  int code;
  double p;
  double scale;
};

__device__ inline double load_value(const RowView& X, i64 index) {
  if (X.type == FLOAT64) return ((const double*)X.data)[index];
  if (X.type == FLOAT32) return float_to_double(((const float*)X.data)[index]);
  unsigned short word = ((const unsigned short*)X.data)[index];
  return float_to_double(X.type == FLOAT16 ? half_to_float(word)
                                           : __uint_as_float((unsigned)word << 16));
}

// Store to `out`, which is float64 if `reference` is and float32 otherwise.
__device__ inline void store_value(void* out, const RowView& reference, i64 index, double value) {
  if (reference.type == FLOAT64)
    ((double*)out)[index] = value;
  else
    ((float*)out)[index] = double_to_float(value);
}

__device__ inline double get_row_scale(const RowView& X, i64 i) {
  return X.code == COSINE ? X.inverse_norms[i] : X.scale;
}

__device__ inline double compute_term(int code, double difference) {
  return code <= COSINE ? difference * difference : fabs(difference);
}

__device__ inline double add_term(int code, double total, double difference) {
  return code < CHEBYSHEV ? total + compute_term(code, difference) : fmax(total, fabs(difference));
}

__device__ __noinline__ double compute_power(double base, double exponent) {
  return pow(base, exponent);
}

// For integer p, multiplication is much faster than pow and bitwise identical on every device.
__device__ inline double compute_minkowski_term(double difference, double p, int integer_p) {
  if (!integer_p) return compute_power(difference, p);
  double term = difference;
#pragma unroll 1
  for (int i = 1; i < integer_p; i++) term *= difference;
  return term;
}

// `for_each_difference(visit)` calls `visit` on the differences of two rows, in feature order.
template <typename ForEachDifference>
__device__ inline double reduce_differences(int code, double p,
                                            ForEachDifference for_each_difference) {
  double total = 0;
  for_each_difference([&](double difference) { total = add_term(code, total, difference); });
  if (code != MINKOWSKI || total == 0) return total;
  // Dividing by the maximum difference keeps the powers in range. If p <= 512 the divisor is a
  // power of two, so the division is exact and can be a multiplication.
  bool is_exact = p <= 512;
  double divisor = is_exact ? __longlong_as_double(__double_as_longlong(total) >> 52 << 52) : total;
  double inverse = 1 / divisor;
  int integer_p = p <= 16 && p == (int)p ? p : 0;
  total = 0;
  for_each_difference([&](double difference) {
    total += compute_minkowski_term(
        is_exact ? fabs(difference) * inverse : fabs(difference) / divisor, p, integer_p);
  });
  return compute_power(total, 1 / p) * divisor;
}

// Call `visit(x, y)` on the values of two rows of type T. Each lane reads different rows, so a
// 16-byte load causes no more cache traffic than a 4-byte load.
template <typename T, typename Visit>
__device__ inline void for_each_typed_pair(const RowView& X, i64 i, const RowView& Y, i64 j,
                                           Visit visit) {
  constexpr int COUNT = 16 / sizeof(T);
  const T* x = (const T*)X.data + i * X.n_features;
  const T* y = (const T*)Y.data + j * X.n_features;
  if (((u64)X.data | (u64)Y.data | X.n_features * sizeof(T)) % 16) {
#pragma unroll 1
    for (int f = 0; f < X.n_features; f++) visit(to_double(x[f]), to_double(y[f]));
    return;
  }
#pragma unroll 1
  for (int f = 0; f < X.n_features; f += COUNT) {
    Vector<T> a = *(const Vector<T>*)(x + f);
    Vector<T> b = *(const Vector<T>*)(y + f);
#pragma unroll
    for (int e = 0; e < COUNT; e++) visit(to_double(a.elements[e]), to_double(b.elements[e]));
  }
}

template <typename Visit>
__device__ inline void for_each_value_pair(const RowView& X, i64 i, const RowView& Y, i64 j,
                                           Visit visit) {
  if (X.type == FLOAT32 && Y.type == FLOAT32) return for_each_typed_pair<float>(X, i, Y, j, visit);
  if (X.type == FLOAT64 && Y.type == FLOAT64) return for_each_typed_pair<double>(X, i, Y, j, visit);
#pragma unroll 1
  for (int f = 0; f < X.n_features; f++)
    visit(load_value(X, i * X.n_features + f), load_value(Y, j * X.n_features + f));
}

__device__ __noinline__ double compute_squared_chord(double x_latitude, double y_latitude,
                                                     double longitude_difference) {
  double latitude_sine = sin((x_latitude - y_latitude) / 2);
  double longitude_sine = sin(longitude_difference / 2);
  return fabs(4 * (latitude_sine * latitude_sine +
                   cos(x_latitude) * cos(y_latitude) * longitude_sine * longitude_sine));
}

__device__ inline double compute_haversine_rdist(const RowView& X, i64 i, const RowView& Y, i64 j) {
  return compute_squared_chord(load_value(X, 2 * i), load_value(Y, 2 * j),
                               load_value(X, 2 * i + 1) - load_value(Y, 2 * j + 1));
}

// The rdist from X[i] to Y[j], summed in feature order, under a metric whose approximate pass uses
// OP. Not inlined, to limit the register use and code size of the tile kernels.
template <int OP>
__device__ __noinline__ double compute_exact_rdist(RowView X, i64 i, RowView Y, i64 j) {
  if (OP == L2_UNEXPANDED && X.code == HAVERSINE) return compute_haversine_rdist(X, i, Y, j);
  double x_factor = get_row_scale(X, i);
  double y_factor = get_row_scale(Y, j);
  if (x_factor == 0 || y_factor == 0) return ZERO_ROW_RDIST;
  int code = OP == L1 ? MANHATTAN : EUCLIDEAN;
  if (OP == LINF) code = X.code == MINKOWSKI ? MINKOWSKI : CHEBYSHEV;
  return reduce_differences(code, X.p, [&](auto visit) {
    for_each_value_pair(X, i, Y, j,
                        [&](double x, double y) { visit(x * x_factor - y * y_factor); });
  });
}

// Sum `term(f)` over f < d in the CPU's order: full groups of eight into eight partial sums, a tree
// reduction of those, then the remainder sequentially. LANES (1 or 8) threads cooperate, and all
// receive the result.
template <int LANES, typename Term>
__device__ inline double sum_in_cpu_order(int d, Term term) {
  constexpr int SUMS_PER_LANE = 8 / LANES;
  double partial[SUMS_PER_LANE] = {};
  for (int f = threadIdx.x % LANES; f < (d & -8); f += 8) {
#pragma unroll
    for (int i = 0; i < SUMS_PER_LANE; i++) partial[i] += term(f + i);
  }
#pragma unroll
  for (int half = SUMS_PER_LANE / 2; half; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; i++) partial[i] += partial[i + half];
  }
  double total = group_sum(partial[0], LANES);
  for (int f = d & -8; f < d; f++) total += term(f);
  return total;
}

// The rdist that is summed and returned to callers. It is within a relative (d + 8) * 2^-52 of
// compute_exact_rdist.
template <int LANES>
__device__ inline double compute_rdist_vectorized(const RowView& X, i64 i, const RowView& Y,
                                                  i64 j) {
  if (X.code == HAVERSINE) return compute_haversine_rdist(X, i, Y, j);
  if (X.code >= CHEBYSHEV) return compute_exact_rdist<LINF>(X, i, Y, j);
  double x_factor = get_row_scale(X, i);
  double y_factor = get_row_scale(Y, j);
  if (x_factor == 0 || y_factor == 0) return ZERO_ROW_RDIST;
  return sum_in_cpu_order<LANES>(X.n_features, [&](int f) {
    return compute_term(X.code, load_value(X, i * X.n_features + f) * x_factor -
                                    load_value(Y, j * X.n_features + f) * y_factor);
  });
}

// The conversion from an rdist to the returned distance.
struct DistanceEpilogue {
  int applies_sqrt;
  int is_squared;
  double weight;
  int is_arc;
};

__device__ __noinline__ double chord_to_arc(double chord) { return 2 * asin(fmin(chord / 2, 1.0)); }

__device__ inline double apply_epilogue(double rdist, double scale,
                                        const DistanceEpilogue& epilogue) {
  double value = (epilogue.applies_sqrt ? sqrt(rdist) : rdist) / scale;
  if (epilogue.is_arc) return chord_to_arc(value);
  return epilogue.is_squared ? value / scale * epilogue.weight : value;
}
