// Packed rows for the approximate pass, and the error bounds of its distances.
// backend/packing.py defines the terms and docs/development/exactness.md derives the bounds. Of the
// distance operations defined there, L2_EXPANDED_16BIT runs on tensor cores.
#pragma once
#include "common.cuh"

constexpr float HALF_CLAMP_LIMIT = 0x1p15f;
// Factors that cover a few float32 rounding errors in the conservative direction.
constexpr float ROUND_UP = 1 + 0x1p-22f;
constexpr float ROUND_DOWN = 1 - 0x1p-22f;

struct PackedRows {
  void* words;    // (n_samples, width); rows are 16-byte aligned and zero-padded
  float* norms;   // (n_samples,)
  float* errors;  // (n_samples,) distance between the row and its packed form
  float* maxima;  // (2,) the maximum norm and the maximum error
  int n_samples;
  int n_features;
  int width;
  int is_half;  // whether the words are float16
};

struct ErrorBounds {
  float relative_factor;
  float norm_term;
  float rounding_error;
  float absolute_error;
};

// Distance bounds carried between assignment steps, in packed units.
struct HamerlyBounds {
  int* labels;
  float* upper;  // on the distance to the assigned center
  float* lower;  // on the distance to every other center
};

template <typename T, int COUNT = 16 / sizeof(T)>
struct alignas(COUNT * sizeof(T)) Vector {
  T elements[COUNT];
};

// An upper bound on the packing error of any row of Y within `length` of a packed row of `norm`.
__device__ inline float bound_operand_error(float norm, float length, const PackedRows& Y,
                                            const ErrorBounds& error_bounds) {
  return fminf((norm + length) * error_bounds.rounding_error + error_bounds.absolute_error,
               Y.maxima[1]);
}

// The maximum approximate distance between a packed row of `norm` and a row of Y whose exact
// distance is at most `length`.
__device__ inline float compute_approx_threshold(float length, float norm, bool is_squared,
                                                 const PackedRows& Y,
                                                 const ErrorBounds& error_bounds) {
  length += bound_operand_error(norm, length, Y, error_bounds);
  return (is_squared ? length * length : length) * error_bounds.relative_factor +
         norm * norm * error_bounds.norm_term;
}

// A float32 upper bound on `length`.
__device__ inline float round_up_to_float(double length) {
  return length * (1 + 0x1p-20) + 0x1p-100;
}
