// Runs a kernel's blocks one after another, in shuffled order, with a fiber for each thread.
//
// A fiber runs until it reaches a barrier or a warp collective. The fibers that a collective
// releases run next, so one warp runs as far ahead of the others as the barriers allow.
#include "runtime.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "races.h"

namespace emulator {
Dim thread, block, block_size, grid_size;

namespace {
constexpr int MAX_BLOCK_SIZE = 1024;
constexpr int STACK_BYTES = 64 * 1024;
constexpr unsigned char POISON = 0xFF;  // NaN as any float, -1 as any integer

struct AsyncCopy {
  void* target;
  const void* source;
};

struct Fiber {
  jmp_buf resume;
  ucontext_t start;
  bool is_started;
  Collective kind;
  unsigned mask;
  LaneData* lane_data;
  std::vector<AsyncCopy> copies;
  alignas(16) char stack[STACK_BYTES];
};

using Entry = void (*)(void**, int*);

Fiber fibers[MAX_BLOCK_SIZE];
jmp_buf block_exit;
sigjmp_buf launch_failed;
const char* error_message;
std::minstd_rand rng;
std::vector<int> ready_threads;
unsigned waiting_lanes[MAX_BLOCK_SIZE / 32];
int barrier_arrivals, barrier_line, finished_count;
bool any_predicate, barrier_result;
Entry entry;
void** arguments;
char* dynamic_bytes;
size_t dynamic_size;

[[noreturn]] void abort_launch(const char* message) {
  error_message = message;
  siglongjmp(launch_failed, 1);
}

void handle_signal(int signal_number) {
  abort_launch(signal_number == SIGSEGV || signal_number == SIGBUS
                   ? "memory access outside any buffer"
                   : "index out of bounds or misaligned access");
}

void release_lanes(int warp, unsigned lanes) {
  size_t first = ready_threads.size();
  for (; lanes; lanes &= lanes - 1) ready_threads.push_back(32 * warp + __builtin_ctz(lanes));
  std::shuffle(ready_threads.begin() + first, ready_threads.end(), rng);
}

void release_block() {
  int warps[MAX_BLOCK_SIZE / 32], count = block_size.x / 32;
  std::iota(warps, warps + count, 0);
  std::shuffle(warps, warps + count, rng);
  for (int i = 0; i < count; i++) release_lanes(warps[i], ~0u);
}

void run_fiber();

[[noreturn]] void run_next_fiber() {
  if (ready_threads.empty()) {
    if (finished_count < (int)block_size.x) abort_launch("deadlock at a barrier or collective");
    _longjmp(block_exit, 1);
  }
  Fiber& next = fibers[thread.x = ready_threads.back()];
  ready_threads.pop_back();
  if (next.is_started) _longjmp(next.resume, 1);
  // setcontext makes a system call, so it only starts a fiber, which is then reused for every
  // block.
  next.is_started = true;
  getcontext(&next.start);
  next.start.uc_stack = {next.stack, 0, STACK_BYTES};
  makecontext(&next.start, run_fiber, 0);
  setcontext(&next.start);
  __builtin_unreachable();
}

void yield_fiber() {
  if (!_setjmp(fibers[thread.x].resume)) run_next_fiber();
}

void run_fiber() {
  for (;;) {
    entry(arguments, nullptr);
    if (!fibers[thread.x].copies.empty())
      abort_launch("a thread exited with pending asynchronous copies");
    finished_count++;
    yield_fiber();
  }
}

// The fragments of mma.sync.m16n8k16. Like tensor cores, this truncates sums toward zero.
void multiply_fragments(Fiber* lanes) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < 32; lane++) {
    int g = lane / 4, t = lane % 4;
    for (int w = 0; w < 6; w++) {
      float* pair = w < 4 ? &a[g + w % 2 * 8][w / 2 * 8 + 2 * t] : &b[g][w % 2 * 8 + 2 * t];
      unsigned word = lanes[lane].lane_data->words[w];
      pair[0] = half_to_float(word);
      pair[1] = half_to_float(word >> 16);
    }
  }
  for (int lane = 0; lane < 32; lane++) {
    for (int c = 0; c < 4; c++) {
      const float *row = a[lane / 4 + c / 2 * 8], *column = b[lane % 4 * 2 + c % 2];
      float& sum = lanes[lane].lane_data->sums[c];
      double exact = sum;
      for (int k = 0; k < 16; k++) exact += row[k] * column[k];
      unsigned long long bits;
      std::memcpy(&bits, &exact, 8);
      bits &= ~0ull << 29;
      std::memcpy(&exact, &bits, 8);
      sum = exact;
    }
  }
}

struct HalfTable {
  float values[1 << 16];
  HalfTable() {
    for (int half = 0; half < 1 << 16; half++) {
      int exponent = half >> 10 & 31, fraction = half & 1023;
      float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                   : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                  : std::ldexp(fraction, -24);
      values[half] = half >> 15 ? -size : size;
    }
  }
} const half_table;
}  // namespace

float half_to_float(unsigned short half) { return half_table.values[half]; }

unsigned short float_to_half(float value) {
  float size = std::fabs(value);
  int sign = std::signbit(value) << 15;
  if (!(size < 65520)) return sign | (std::isnan(size) ? 0x7fff : 0x7c00);
  int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + (int)std::nearbyint(std::ldexp(size, 10 - exponent)));
}

void* get_dynamic_shared() { return dynamic_bytes; }

void record_access(const void* address, unsigned long size, bool is_write) {
  if (races::detect_race(address, size, is_write)) abort_launch("data race");
}

void start_async_copy(void* shared, const void* global) {
  if (((size_t)shared | (size_t)global) % 16) abort_launch("misaligned asynchronous copy");
  if ((size_t)((char*)shared - dynamic_bytes) >= dynamic_size)
    abort_launch("asynchronous copy outside shared memory");
  record_access(global, 16, false);
  record_access(shared, 16, true);
  std::memset(shared, POISON, 16);  // undefined until wait_async_copies
  fibers[thread.x].copies.push_back({shared, global});
}

void wait_async_copies() {
  for (AsyncCopy copy : fibers[thread.x].copies) {
    record_access(copy.target, 16, true);
    std::memcpy(copy.target, copy.source, 16);
  }
  fibers[thread.x].copies.clear();
}

bool wait_at_barrier(int line, bool predicate) {
  if (barrier_arrivals && line != barrier_line) abort_launch("threads wait at different barriers");
  any_predicate = predicate || (barrier_arrivals && any_predicate);
  barrier_line = line;
  if (++barrier_arrivals == (int)block_size.x) {
    barrier_arrivals = 0;
    barrier_result = any_predicate;
    races::barrier_count++;
    release_block();
  }
  yield_fiber();
  return barrier_result;
}

void run_collective(Collective kind, unsigned mask, LaneData& lane_data) {
  int warp = thread.x / 32;
  int lane_index = thread.x % 32;
  Fiber* lanes = fibers + 32 * warp;
  if (!(mask >> lane_index & 1)) abort_launch("a lane is missing from its own mask");
  if (kind == SHUFFLE && !(mask >> (lane_data.source_lane &= 31) & 1))
    abort_launch("a shuffle reads outside its mask");
  lanes[lane_index].kind = kind;
  lanes[lane_index].mask = mask;
  lanes[lane_index].lane_data = &lane_data;
  bool is_complete = ((waiting_lanes[warp] |= 1u << lane_index) & mask) == mask;
  for (unsigned remaining = mask; is_complete && remaining; remaining &= remaining - 1) {
    const Fiber& lane = lanes[__builtin_ctz(remaining)];
    is_complete = lane.mask == mask && lane.kind == kind;
  }
  if (is_complete) {
    unsigned long long values[32], ballot = 0;
    for (int i = 0; i < 32; i++)
      if (mask >> i & 1)
        ballot |= (unsigned long long)((values[i] = lanes[i].lane_data->value) != 0) << i;
    for (int i = 0; i < 32; i++)
      if (mask >> i & 1)
        lanes[i].lane_data->value =
            kind == SHUFFLE ? values[lanes[i].lane_data->source_lane] : ballot;
    if (kind == MMA) multiply_fragments(lanes);
    if (kind == WARP_BARRIER) races::warp_barrier_counts[warp]++;
    waiting_lanes[warp] &= ~mask;
    release_lanes(warp, mask);
  }
  yield_fiber();
}

// Returns an error message, or null. `static_shared` is the kernel's static shared memory range.
extern "C" const char* launch(Entry kernel, void** args, unsigned blocks, unsigned threads,
                              char* dynamic_shared, size_t size, char* const* static_shared,
                              unsigned seed, bool detects_races) {
  constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  struct sigaction handler = {}, previous_handlers[4];
  handler.sa_handler = handle_signal;
  for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &handler, previous_handlers + i);
  entry = kernel;
  arguments = args;
  grid_size.x = blocks;
  block_size.x = threads;
  dynamic_bytes = dynamic_shared;
  dynamic_size = size;
  error_message = nullptr;
  races::is_enabled = detects_races;
  races::global_locations = {};
  races::stacks = {(char*)fibers, (char*)(fibers + MAX_BLOCK_SIZE)};
  races::static_shared = {static_shared[0], static_shared[1]};
  races::dynamic_shared = {dynamic_shared, dynamic_shared + size};
  rng.seed(seed);
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), rng);
  if (!sigsetjmp(launch_failed, 1)) {
    for (volatile unsigned i = 0; i < blocks; i = i + 1) {
      block.x = order[i];
      finished_count = 0;
      races::shared_locations.clear();
      std::memset(static_shared[0], POISON, static_shared[1] - static_shared[0]);
      std::memset(dynamic_shared, POISON, size);
      release_block();
      if (!_setjmp(block_exit)) run_next_fiber();
    }
  } else {
    for (Fiber& fiber : fibers) {
      fiber.is_started = false;
      fiber.copies.clear();
    }
    std::fill_n(waiting_lanes, MAX_BLOCK_SIZE / 32, 0);
    ready_threads.clear();
    barrier_arrivals = 0;
  }
  for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], previous_handlers + i, nullptr);
  return error_message;
}
}  // namespace emulator
