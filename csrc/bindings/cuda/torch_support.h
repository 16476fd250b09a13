// What every CUDA binding needs from torch's stable ABI: the device, the stream, new tensors and errors.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <stdexcept>

#include "bindings/namespace.h"
#include "common/device_info.h"
#include "common/dtype.h"
#include "common/status.h"

namespace flash_ext::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Makes a tensor's GPU the current one for the length of an op. Every op starts with one, so this is also
// where an earlier call's wrong index is raised, unless the op only continues a call that has looked already.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor, bool continues_call = false);

  cudaStream_t stream() const { return stream_; }
  const DeviceInfo& info() const;

  // An uninitialized contiguous tensor on this GPU.
  Tensor empty(Sizes sizes, ScalarType type) const;

 private:
  int32_t index_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

DType dtype_of(const Tensor& tensor);

// std::invalid_argument reaches Python as ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void throw_if_error(const Status& status) {
  if (!status.ok()) throw std::runtime_error("flash_ext: " + status.message());
}

}  // namespace flash_ext::bindings
