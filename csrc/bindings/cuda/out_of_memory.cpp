// The one use of torch outside its stable ABI, which turns every exception into a number. Users catch
// torch.OutOfMemoryError to try a smaller batch, and only torch itself can throw that.
#include "bindings/cuda/out_of_memory.h"

#undef TORCH_TARGET_VERSION
#include <c10/core/Allocator.h>

namespace flash_ext::bindings {

void raise_if_out_of_memory(size_t bytes) { c10::GetAllocator(c10::DeviceType::CUDA)->allocate(bytes); }

}  // namespace flash_ext::bindings
