// All inline PTX. tests/emulator/cuda.h defines PTX_CUH and models these functions instead.
#ifndef PTX_CUH
#define PTX_CUH

// CuPy compiles with -ftz=true, under which a plain cast flushes float32 subnormals to zero.
__device__ inline double float_to_double(float value) {
  double result;
  asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
  return result;
}

__device__ inline float double_to_float(double value) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
  return result;
}

__device__ inline float half_to_float(unsigned short half) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(half));
  return result;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// The relative error is at most 2^-23.
__device__ inline float approx_sqrt(float square) {
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(square));
  return root;
}

__device__ inline void* get_dynamic_shared() {
  extern __shared__ uint4 dynamic_vectors[];
  return dynamic_vectors;
}

// Copy 16 aligned bytes from global to shared memory. They are valid after wait_async_copies().
__device__ inline void start_async_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  unsigned address = (unsigned)__cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(address), "l"(__cvta_generic_to_global(global))
               : "memory");
#else
  *(uint4*)shared = *(const uint4*)global;
#endif
}

__device__ inline void wait_async_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Warp-collective C += A @ B, with A 16 x 16 float16, B 16 x 8 float16 and C 16 x 8 float32.
// With g = lane / 4 and t = lane % 4, and two float16 values per word:
//   a0 = A[g][2t..]  a1 = A[g + 8][2t..]  a2 = A[g][2t + 8..]  a3 = A[g + 8][2t + 8..]
//   b0 = B[2t..][g]  b1 = B[2t + 8..][g]  c0, c1 = C[g][2t..]  c2, c3 = C[g + 8][2t..]
__device__ inline void warp_mma(float& c0, float& c1, float& c2, float& c3, unsigned a0,
                                unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n\t"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

#endif
