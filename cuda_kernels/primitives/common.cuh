// Types, thread indexing and warp reductions.
//
// All files compile with --fmad=false, so float64 results are bitwise identical to the CPU's; the
// approximate pass calls fma explicitly. Blocks and grids are one-dimensional, the block size is a
// multiple of 32, and a kernel accepts any grid size unless its comment says otherwise.
//
// Uppercase names that no file defines are macros from the host: either a file's launcher
// constants, or SHARED_CONSTANTS in gpucluster/backend/kernel_source.py.
#pragma once
#include "ptx.cuh"

using i64 = long long;
using u64 = unsigned long long;

constexpr unsigned FULL_WARP_MASK = 0xffffffffu;

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

__device__ inline double to_double(float value) { return float_to_double(value); }
__device__ inline double to_double(double value) { return value; }

__device__ inline int get_lane_index() { return threadIdx.x & 31; }
__device__ inline i64 get_thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 get_thread_count() { return (i64)gridDim.x * blockDim.x; }

// The lane mask of this thread's group of `lanes` threads. `lanes` is a power of two.
__device__ inline unsigned get_group_mask(int lanes) {
  return (FULL_WARP_MASK >> (32 - lanes)) << (get_lane_index() & -lanes);
}

// Butterfly reduction over a group of `lanes` threads. Every lane receives the result.
template <typename T, typename Combine>
__device__ inline T group_reduce(T value, int lanes, Combine combine) {
  for (int step = lanes / 2; step; step /= 2)
    value = combine(value, __shfl_xor_sync(get_group_mask(lanes), value, step));
  return value;
}

template <typename T>
__device__ inline T group_sum(T value, int lanes = 32) {
  return group_reduce(value, lanes, [](T a, T b) { return a + b; });
}

template <typename T>
__device__ inline T warp_min(T value) {
  return group_reduce(value, 32, [](T a, T b) { return a < b ? a : b; });
}

template <typename T>
__device__ inline T warp_max(T value) {
  return group_reduce(value, 32, [](T a, T b) { return a > b ? a : b; });
}

// Replace `value` by the warp's minimum, and `key` by the lowest key among the lanes that hold it.
__device__ inline void warp_argmin(double& value, int& key) {
  double min_value = warp_min(value);
  key = warp_min(value == min_value ? key : SENTINEL);
  value = min_value;
}

__device__ inline int count_lower_lanes(unsigned ballot) {
  return __popc(ballot & ((1u << get_lane_index()) - 1));
}

// Warp-collective. Lanes whose `predicate` is true append `value` to `list`, in unspecified order.
__device__ inline void warp_append(int* list, int* count, int value, bool predicate) {
  unsigned ballot = __ballot_sync(FULL_WARP_MASK, predicate);
  if (!ballot) return;
  int offset = get_lane_index() == 0 ? atomicAdd(count, __popc(ballot)) : 0;
  offset = __shfl_sync(FULL_WARP_MASK, offset, 0);
  if (predicate) list[offset + count_lower_lanes(ballot)] = value;
}

// The SplitMix64 output at index `position` of the sequence seeded with `key`.
__device__ inline u64 splitmix64(u64 key, u64 position) {
  u64 state = key + position * 0x9E3779B97F4A7C15ull;
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ull;
  return (state ^ (state >> 27)) * 0x94D049BB133111EBull;
}

// Non-negative floats sort like their bits. A stale read only causes a redundant atomic.
__device__ inline void atomic_max(float* address, float value) {
  if (value > *address) atomicMax((int*)address, __float_as_int(value));
}

// Shared memory has a native 32-bit atomic add but needs a retry loop for 64 bits, so add the two
// halves with a carry. `*sum` is valid once all threads have finished.
__device__ inline void atomic_add_shared(u64* sum, u64 addend) {
  unsigned* halves = (unsigned*)sum;
  unsigned low = (unsigned)addend;
  unsigned high = (unsigned)(addend >> 32);
  high += atomicAdd(halves, low) + low < low;
  if (high) atomicAdd(halves + 1, high);
}
