// The INT4 group sizes that the kernels take. 0 stands for a whole row.
#pragma once

#include "bindings/cuda/torch_support.h"

namespace flash_ext::bindings {

inline void require_group_size(int64_t size) {
  require(size == 0 || size == 32 || size == 64 || size == 128, "group_size must be 32, 64, 128 or 0");
}

}  // namespace flash_ext::bindings
