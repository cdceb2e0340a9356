// The CUDA built-ins, so that g++ compiles cuda_kernels/ unchanged. runtime.cpp runs the threads.
//
// Static shared memory becomes the library's only zero-initialized data, which the runtime
// poisons before each block. The functions of ptx.cuh are modeled from the PTX manual.
#pragma once
#include "runtime.h"

#define PTX_CUH
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __noinline__ __attribute__((noinline))

namespace emulator {
template <typename To, typename From>
inline To bit_cast(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <int... I>
struct Indices {};

template <typename... Parameters, int... I>
inline void call_kernel(void (*kernel)(Parameters...), void** args, Indices<I...>) {
  kernel(*(Parameters*)args[I]...);
}

// If `sizes` is not null, write the parameter sizes to it instead of running the kernel.
template <typename... Parameters>
inline void enter_kernel(void (*kernel)(Parameters...), void** args, int* sizes) {
  if (sizes)
    ((*sizes++ = sizeof(Parameters)), ...);
  else
    call_kernel(kernel, args, Indices<__integer_pack(int(sizeof...(Parameters)))...>());
}
}  // namespace emulator

#define threadIdx emulator::thread
#define blockIdx emulator::block
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

#define __syncthreads() (void)emulator::wait_at_barrier(__LINE__, false)
#define __syncthreads_or(predicate) emulator::wait_at_barrier(__LINE__, predicate)

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  emulator::LaneData lane_data{predicate};
  emulator::run_collective(emulator::BALLOT, mask, lane_data);
  return lane_data.value;
}

inline void __syncwarp() {
  emulator::LaneData lane_data{};
  emulator::run_collective(emulator::WARP_BARRIER, ~0u, lane_data);
}

template <typename T>
inline T __shfl_sync(unsigned mask, T value, int source_lane) {
  emulator::LaneData lane_data{emulator::bit_cast<unsigned long long>(value), source_lane};
  emulator::run_collective(emulator::SHUFFLE, mask, lane_data);
  return emulator::bit_cast<T>(lane_data.value);
}

template <typename T>
inline T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, (threadIdx.x & 31) ^ lane_mask);
}

inline unsigned __match_any_sync(unsigned mask, int value) {
  unsigned match_mask = 0;
  for (int lane = 0; lane < 32; lane++)
    match_mask |= unsigned(__shfl_sync(mask, value, lane) == value) << lane;
  return match_mask;
}

// Store `update(old)` and return `old`. races.h does not count a volatile store as a plain write.
template <typename T, typename Update>
inline T update_atomically(volatile T* address, Update update) {
  T old = *address;
  *address = update(old);
  return old;
}

// Only the overloads that CUDA has, and no floating-point atomics: they are not reproducible.
#define ATOMIC(name, T, result)                                       \
  inline T name(T* address, T value) {                                \
    return update_atomically(address, [&](T old) { return result; }); \
  }
#define INTEGER_FUNCTIONS(T)                       \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; } \
  ATOMIC(atomicMin, T, min(old, value))            \
  ATOMIC(atomicMax, T, max(old, value))
INTEGER_FUNCTIONS(int)
INTEGER_FUNCTIONS(unsigned)
INTEGER_FUNCTIONS(long long)
INTEGER_FUNCTIONS(unsigned long long)
ATOMIC(atomicAdd, int, old + value)
ATOMIC(atomicAdd, unsigned, old + value)
ATOMIC(atomicAdd, unsigned long long, old + value)
inline int atomicCAS(int* address, int expected, int value) {
  return update_atomically(address, [&](int old) { return old == expected ? value : old; });
}

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __clz(int word) { return word ? __builtin_clz(word) : 32; }
inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __ffsll(long long word) { return __builtin_ffsll(word); }
inline int __float_as_int(float value) { return emulator::bit_cast<int>(value); }
inline float __int_as_float(int word) { return emulator::bit_cast<float>(word); }
inline float __uint_as_float(unsigned word) { return emulator::bit_cast<float>(word); }
inline long long __double_as_longlong(double value) { return emulator::bit_cast<long long>(value); }
inline double __longlong_as_double(long long word) { return emulator::bit_cast<double>(word); }

// A separate namespace avoids conflicts with g++'s built-in declarations.
inline namespace math {
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float sqrtf(float a) { return __builtin_sqrtf(a); }
inline float fmax(float a, float b) { return fmaxf(a, b); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float fabs(float a) { return __builtin_fabsf(a); }
inline float sqrt(float a) { return sqrtf(a); }
inline float exp2(float a) { return __builtin_exp2f(a); }
inline double fmin(double a, double b) { return a < b || b != b ? a : b; }
inline double fmax(double a, double b) { return a > b || b != b ? a : b; }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double fabs(double a) { return __builtin_fabs(a); }
inline double sqrt(double a) { return __builtin_sqrt(a); }
inline double exp2(double a) { return __builtin_exp2(a); }
inline double sin(double a) { return __builtin_sin(a); }
inline double asin(double a) { return __builtin_asin(a); }
inline double cos(double a) { return __builtin_cos(a); }
inline double pow(double a, double b) { return __builtin_pow(a, b); }
}  // namespace math

inline double float_to_double(float value) { return value; }
inline float double_to_float(double value) { return value; }
inline float approx_sqrt(float square) { return sqrtf(square); }
using emulator::float_to_half;
using emulator::get_dynamic_shared;
using emulator::half_to_float;
using emulator::start_async_copy;
using emulator::wait_async_copies;

inline void warp_mma(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1,
                     unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  emulator::LaneData lane_data{0, 0, {a0, a1, a2, a3, b0, b1}, {c0, c1, c2, c3}};
  emulator::run_collective(emulator::MMA, ~0u, lane_data);
  c0 = lane_data.sums[0];
  c1 = lane_data.sums[1];
  c2 = lane_data.sums[2];
  c3 = lane_data.sums[3];
}
