"""The CUDA backend: wrappers that launch the kernels of cuda_kernels/ on CuPy arrays."""
