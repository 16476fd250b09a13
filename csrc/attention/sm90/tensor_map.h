// Describes a tensor to the TMA unit, which then copies boxes of it and fills what lies outside with zeros.
#pragma once

#include <cuda.h>

#include "attention/model/params.h"
#include "common/status.h"

namespace flash_ext::attention::sm90 {

struct Extents {
  int batch;
  int heads;
  int rows;
  int cols;
};

struct Box {
  int rows;
  int cols;
};

// Each row of a box is swizzled as a whole, so it has 32 or 64 columns.
Status describe(CUtensorMap& map, const HalfTensor& tensor, Extents extents, Box box);

// Not swizzled.
Status describe(CUtensorMap& map, const HeadTensor<float>& tensor, Extents extents, Box box);

}  // namespace flash_ext::attention::sm90
