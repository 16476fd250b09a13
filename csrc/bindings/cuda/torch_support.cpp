#include "bindings/cuda/torch_support.h"

#include <array>
#include <vector>

#include "bindings/cuda/out_of_memory.h"
#include "bindings/cuda/wrong_index.h"
#include "common/cuda_status.h"

namespace flash_ext::bindings {
namespace {

constexpr size_t kMaxDims = 64;  // torch's own limit

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  throw_if_error(cuda_status(cudaDeviceGetAttribute(&value, attribute, device), "querying the GPU"));
  return value;
}

std::vector<DeviceInfo> query_devices() {
  int count = 0;
  throw_if_error(cuda_status(cudaGetDeviceCount(&count), "counting GPUs"));
  std::vector<DeviceInfo> devices;
  for (int device = 0; device < count; ++device) {
    devices.push_back({attribute_of(device, cudaDevAttrComputeCapabilityMajor) * 10 +
                           attribute_of(device, cudaDevAttrComputeCapabilityMinor),
                       attribute_of(device, cudaDevAttrMultiProcessorCount),
                       attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin),
                       attribute_of(device, cudaDevAttrL2CacheSize)});
  }
  return devices;
}

}  // namespace

DeviceScope::DeviceScope(const Tensor& tensor, bool continues_call)
    : index_(tensor.get_device_index()), guard_(index_) {
  if (!continues_call) raise_wrong_index();
  // The guard does nothing when the index already matches, which leaves a new thread without a context.
  throw_if_error(cuda_status(cudaSetDevice(index_), "selecting the GPU"));
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, &stream));
  stream_ = static_cast<cudaStream_t>(stream);
}

const DeviceInfo& DeviceScope::info() const {
  static const std::vector<DeviceInfo> devices = query_devices();
  return devices.at(index_);
}

Tensor DeviceScope::empty(Sizes sizes, ScalarType type) const {
  require(sizes.size() <= kMaxDims, "a tensor has too many dimensions");
  std::array<int64_t, kMaxDims> strides;
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= sizes[dim] > 1 ? sizes[dim] : 1;
  }
  const auto shim_type = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle = nullptr;
  const auto allocate = [&] {
    return aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(),
                                    shim_type, aoti_torch_device_type_cuda(), index_, &handle);
  };
  if (allocate() != AOTI_TORCH_SUCCESS) {
    raise_if_out_of_memory(stride * aoti_torch_dtype_element_size(shim_type));
    TORCH_ERROR_CODE_CHECK(allocate());  // Memory has come free since, or something else is wrong.
  }
  return Tensor(handle);
}

DType dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Float:
      return DType::kFloat32;
    default:
      throw std::invalid_argument("CUDA kernels take float16, bfloat16 or float32 tensors");
  }
}

}  // namespace flash_ext::bindings
