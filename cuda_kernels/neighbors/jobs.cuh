// The work queue from which the warps of a launch take their tree traversals (traversal.cuh).
#pragma once
#include "common.cuh"

// A traversal that refines most of the rows that it visits is aborted, and the host reruns its job
// with float64 boxes.
struct JobQueue {
  u64* counters;       // the next job index, and the number of aborted jobs
  const i64* job_ids;  // the jobs to run; null means all
  i64 job_id_count;
  i64* aborted_ids;
  int max_refine_batches;  // per traversal; a batch has one exact distance per lane
  i64 work_budget;         // the work, in leaves, after which a warp takes no new job
};

struct JobResult {
  unsigned work;
  bool is_aborted;
};

// Call `run(job)`, which returns a JobResult, until no job remains or this warp exceeds
// `work_budget`. The work of a traversal is not known in advance, so the budget bounds the launch;
// the host relaunches while jobs remain.
template <typename Run>
__device__ inline void for_each_job(const JobQueue& jobs, i64 job_count, Run run) {
  for (i64 work = 0; work < jobs.work_budget;) {
    i64 job = __shfl_sync(FULL_WARP_MASK, get_lane_index() ? 0 : atomicAdd(jobs.counters, 1ull), 0);
    if (job >= (jobs.job_ids ? jobs.job_id_count : job_count)) return;
    if (jobs.job_ids) job = jobs.job_ids[job];
    JobResult result = run(job);
    if (result.is_aborted && !get_lane_index())
      jobs.aborted_ids[atomicAdd(jobs.counters + 1, 1ull)] = job;
    work += 1 + result.work;
  }
}
