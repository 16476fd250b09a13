// Checked kernel launches, with large shared memory and programmatic dependent launch where they apply.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "common/cuda_status.h"
#include "common/macros.h"

namespace flash_ext {

// On Hopper, `launch` lets a kernel start while earlier work in the stream is still running. So every
// kernel calls this before it first reads or writes global memory.
FLASH_EXT_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel take free SMs and set itself up. It still waits for all of this one's results.
FLASH_EXT_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int smem_bytes = 0;
  bool columns_are_clusters = false;  // Hopper's, of the CTAs that share a blockIdx.x
};

namespace detail {

enum class KernelState : char { kUnprepared, kStartsInOrder, kStartsEarly };

inline Status prepare_kernel(const void* kernel, int device, KernelState& state) {
  cudaFuncAttributes attributes;
  FLASH_EXT_RETURN_IF_ERROR(cuda_status(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel"));
  int smem_limit = 0;
  FLASH_EXT_RETURN_IF_ERROR(
      cuda_status(cudaDeviceGetAttribute(&smem_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                  "querying the GPU"));
  const int dynamic_limit = smem_limit - static_cast<int>(attributes.sharedSizeBytes);
  FLASH_EXT_RETURN_IF_ERROR(
      cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_limit),
                  "raising a kernel's shared memory limit"));
  // Code compiled for an older GPU has no wait in it, even when the driver runs its PTX on Hopper.
  state = attributes.ptxVersion >= 90 ? KernelState::kStartsEarly : KernelState::kStartsInOrder;
  return {};
}

}  // namespace detail

template <auto kKernel, class... Args>
Status launch(const LaunchShape& shape, cudaStream_t stream, const Args&... args) {
  using detail::KernelState;
  constexpr int kMaxDevices = 128;  // torch's own limit
  static std::array<std::atomic<KernelState>, kMaxDevices> states{};

  int device = 0;
  FLASH_EXT_RETURN_IF_ERROR(cuda_status(cudaGetDevice(&device), "finding the current GPU"));
  KernelState state = states.at(device).load();
  if (state == KernelState::kUnprepared) {
    FLASH_EXT_RETURN_IF_ERROR(detail::prepare_kernel(reinterpret_cast<const void*>(kKernel), device, state));
    states[device].store(state);
  }

  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {1, shape.grid.y, 1};
  const unsigned used = state == KernelState::kStartsEarly ? 1 + shape.columns_are_clusters : 0;
  const cudaLaunchConfig_t config{shape.grid, shape.block, static_cast<size_t>(shape.smem_bytes),
                                  stream,     attributes,  used};
  return cuda_status(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

}  // namespace flash_ext
