// CUDA runtime errors as a Status.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "common/status.h"

namespace flash_ext {

inline Status cuda_status(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Reported here, so it must not surface again in an unrelated call.
  return Status::error(std::string(action) + ": " + cudaGetErrorString(error));
}

}  // namespace flash_ext
