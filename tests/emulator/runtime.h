// The functions and variables of runtime.cpp that kernels use.
#pragma once

namespace emulator {
struct Dim {
  unsigned x;
};

// One lane's input to and output from a warp collective.
struct LaneData {
  unsigned long long value;
  int source_lane;
  unsigned words[6];
  float sums[4];
};

enum Collective { SHUFFLE, BALLOT, MMA, WARP_BARRIER };

#pragma GCC visibility push(default)
extern Dim thread, block, block_size, grid_size;
void* get_dynamic_shared();
bool wait_at_barrier(int line, bool predicate);
void run_collective(Collective kind, unsigned mask, LaneData& lane_data);
void record_access(const void* address, unsigned long size, bool is_write);
void start_async_copy(void* shared, const void* global);
void wait_async_copies();
float half_to_float(unsigned short half);
unsigned short float_to_half(float value);
#pragma GCC visibility pop
}  // namespace emulator
