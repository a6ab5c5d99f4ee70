#pragma once

// Begins an inline function that CUDA kernels call too.
#ifdef __CUDACC__
#define ZD_PORTABLE __host__ __device__ inline
#else
#define ZD_PORTABLE inline
#endif
