// Conversion to and from the INT4 format of docs/int4.md.
#pragma once

#include <cuda_runtime_api.h>

#include "common/rows.h"
#include "common/status.h"

namespace flash_ext {

// Dense arrays: packed is (rows, words), scale and offset are (rows, groups).
struct Int4Rows {
  uint32_t* packed;
  void* scale;
  void* offset;    // null when symmetric
  DType dtype;     // of scale and offset
  int group_size;  // a multiple of 32, or at least the width
};

Status quantize_int4(const RowSpace& space, const Rows& x, const Int4Rows& result, cudaStream_t stream);

// `out` is dense.
Status dequantize_int4(const RowSpace& space, const Int4Rows& source, const Rows& out, cudaStream_t stream);

}  // namespace flash_ext
