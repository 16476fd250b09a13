#include "hopper/tensor_map_encoder.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <string>

namespace flash_ext {
namespace {

// Looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

Status encode_tensor_map(CUtensorMap& map, const void* data, CUtensorMapDataType type, const TensorAxes& axes,
                         CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion) {
  static const auto encoder = find_encoder();
  if (encoder == nullptr) return Status::error("the CUDA driver has no cuTensorMapEncodeTiled; update it");
  const cuuint32_t steps[TensorAxes::kMost] = {1, 1, 1, 1, 1};
  const CUresult result =
      encoder(&map, type, axes.count, const_cast<void*>(data), axes.sizes, axes.byte_strides, axes.box_sizes,
              steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Status::error("describing a tensor for TMA failed with driver error " + std::to_string(result));
}

}  // namespace flash_ext
