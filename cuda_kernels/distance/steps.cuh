// The convergence test for Lloyd steps that the host enqueues without reading their results.
//
// Step s reads record s % 3, accumulates into the next record, and clears the third. Once a record
// meets the stop condition, all later kernels return immediately and write nothing.
#pragma once
#include "common.cuh"

// The squared center shifts are summed in fixed point, rounded down, with the tolerance scaled to
// this value. The device therefore stops whenever the host would, and the host decides finally.
constexpr u64 TOLERANCE_UNIT = 1ull << 30;

// Statistics of the centers that one step passes to the next.
struct StepRecord {
  u64 squared_shift;
  int has_empty_cluster;
  float max_shift;         // in packed units
  float packed_maxima[2];  // as PackedRows::maxima
};

// Zeroed before step 0.
struct Progress {
  int completed_count;
  StepRecord records[3];
};
static_assert(sizeof(Progress) == PROGRESS_BYTES, "Update PROGRESS_BYTES in kernel_source.py.");

// `progress` is null, and `index` is 0, for a launch outside a queue of steps.
struct Step {
  void* progress;
  int index;
};

__device__ inline StepRecord& get_record(const Step& step, int offset = 0) {
  return ((Progress*)step.progress)->records[(step.index + offset) % 3];
}

__device__ inline volatile int& get_completed_count(const Step& step) {
  return ((Progress*)step.progress)->completed_count;
}

// Uniform over a launch: while it runs, the completed count can only increase past step.index.
__device__ inline bool is_skipped(const Step& step) {
  if (step.index == 0) return false;
  const StepRecord& record = get_record(step);
  return get_completed_count(step) < step.index || record.has_empty_cluster ||
         record.squared_shift <= TOLERANCE_UNIT + 1;
}
