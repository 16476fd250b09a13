// An attention call without its data: all that planning needs.
#pragma once

#include "attention/model/band.h"
#include "attention/model/head_dims.h"
#include "common/dtype.h"

namespace flash_ext::attention {

struct Problem {
  DType dtype;
  int batch;
  int heads_q;
  int heads_kv;
  HeadDims dims;
  Band band;  // rows are queries

  FLASH_EXT_HOST_DEVICE int seqlen_q() const { return band.rows; }
  FLASH_EXT_HOST_DEVICE int seqlen_k() const { return band.cols; }
  // Query heads that share one head of keys and values.
  FLASH_EXT_HOST_DEVICE int group_size() const { return heads_q / heads_kv; }
};

}  // namespace flash_ext::attention
