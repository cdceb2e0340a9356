// Average and complete linkage. gpucluster/backend/protocols/linkage_matrix.py defines the structs.
#pragma once
#include "common.cuh"

struct ClusterSegments {
  const i64* offsets;
  const double* weights;
};

struct SegmentRange {
  i64 row_start;
  i64 row_stop;
  i64 segment_start;
  i64 segment_stop;
  i64 base_segment;
};

struct LinkageMatrixState {
  double* sizes;
  double* heights;
  double* bounds;
  int* nearest_slots;
  double* linkages;
};

struct KnnLinkageState {
  const int* neighbors;
  const double* distances;
  const double* weights;
  const int* cluster_ids;
  const int* next_rows;
  const double* sizes;
  int precomputed;
};

__device__ inline double accumulate_linkage(double total, double value, double weight,
                                            bool complete_linkage) {
  return complete_linkage ? fmax(total, value) : total + value * weight;
}
