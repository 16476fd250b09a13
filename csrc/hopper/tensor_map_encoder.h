// The driver's function that describes a tensor to the TMA unit.
#pragma once

#include <cuda.h>

#include "common/status.h"

namespace flash_ext {

// The innermost axis comes first. It is dense, and so has no stride.
struct TensorAxes {
  static constexpr int kMost = 5;

  int count;
  cuuint64_t sizes[kMost];
  cuuint64_t byte_strides[kMost - 1];
  cuuint32_t box_sizes[kMost];  // of what one instruction copies
};

// What a box has outside the tensor loads as zeros.
Status encode_tensor_map(CUtensorMap& map, const void* data, CUtensorMapDataType type, const TensorAxes& axes,
                         CUtensorMapSwizzle swizzle,
                         CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

}  // namespace flash_ext
