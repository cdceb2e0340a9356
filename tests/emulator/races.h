// Detects data races that no fiber schedule exposes, such as two blocks adding to one value.
//
// With -fsanitize=thread, g++ reports each access to the hooks below. Two threads race if they
// access one location, one of them with a plain write, and no barrier separates the accesses. No
// barrier orders two blocks. Atomic and volatile accesses race only with plain writes.
#pragma once
#include <algorithm>
#include <unordered_map>

#include "runtime.h"

namespace emulator::races {
constexpr int NONE = -1, MANY = -2;

// The threads that made one kind of access to a location since the last barrier that orders them.
struct AccessSet {
  int block = NONE, warp, lane;
  unsigned barrier_count, warp_barrier_count;

  bool happens_before(const AccessSet& next) const {
    if (block != next.block) return block == NONE;
    if (barrier_count != next.barrier_count) return true;
    return warp == next.warp &&
           (warp_barrier_count != next.warp_barrier_count || lane == next.lane);
  }

  void add(const AccessSet& next) {
    if (happens_before(next))
      *this = next;
    else if (block != next.block)
      block = MANY;
    else if (warp != next.warp)
      warp = MANY;
    else
      lane = MANY;
  }
};

struct Location {
  AccessSet writers, non_writers;
};

struct AddressRange {
  const char *start, *stop;
  bool contains(const char* pointer) const { return start <= pointer && pointer < stop; }
};

inline bool is_enabled;
inline AddressRange stacks, static_shared, dynamic_shared;
inline unsigned barrier_count, warp_barrier_counts[32];
inline std::unordered_map<const char*, Location> global_locations, shared_locations;

// Record an access and return whether it races. A location is a 4-byte word or a narrower value.
inline bool detect_race(const void* address, size_t size, bool is_write) {
  auto pointer = (const char*)address;
  if (!is_enabled || stacks.contains(pointer) || address == &thread || address == &block)
    return false;
  int warp = thread.x / 32;
  AccessSet access{(int)block.x, warp, (int)thread.x % 32, barrier_count,
                   warp_barrier_counts[warp]};
  auto& locations = static_shared.contains(pointer) || dynamic_shared.contains(pointer)
                        ? shared_locations
                        : global_locations;
  for (size_t offset = 0; offset < size; offset += 4) {
    Location& location = locations[pointer + offset];
    if (!location.writers.happens_before(access) ||
        (is_write && !location.non_writers.happens_before(access)))
      return true;
    (is_write ? location.writers : location.non_writers).add(access);
  }
  return false;
}
}  // namespace emulator::races

#define HOOK(name, size, is_write) \
  extern "C" void __tsan_##name(void* pointer) { emulator::record_access(pointer, size, is_write); }
#define HOOKS(size)                      \
  HOOK(read##size, size, false)          \
  HOOK(write##size, size, true)          \
  HOOK(volatile_read##size, size, false) \
  HOOK(volatile_write##size, size, false)
HOOKS(1);
HOOKS(2);
HOOKS(4);
HOOKS(8);
HOOKS(16);

extern "C" void __tsan_read_range(void* pointer, size_t size) {
  emulator::record_access(pointer, size, false);
}
extern "C" void __tsan_write_range(void* pointer, size_t size) {
  emulator::record_access(pointer, size, true);
}
extern "C" void __tsan_init() {}
