// Function qualifiers for code that both a host compiler and nvcc read.
#pragma once

#ifdef __CUDACC__
#define FLASH_EXT_HOST_DEVICE __host__ __device__ __forceinline__
#define FLASH_EXT_DEVICE __device__ __forceinline__
#else
#define FLASH_EXT_HOST_DEVICE inline
#endif
