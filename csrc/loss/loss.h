// The kernels around the matrix products of linear_cross_entropy.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/model/wrong_index.h"
#include "common/device_info.h"
#include "common/rows.h"
#include "common/status.h"

namespace flash_ext {

// Each row's loss, and on request the gradient in the row's place.
struct CrossEntropy {
  uint32_t tokens;
  int words;
  Rows logits;  // aligned, and padded to whole vectors. The padding gets a gradient of 0.
  const int64_t* targets;
  const float* gains;  // what each row's gradient is multiplied by. Null leaves the logits as they are.
  float* losses;
  int64_t ignore_index;
  float label_smoothing;
  float softcap;  // 0 is off
  float scale;    // positive. The gradient is that of the scaled logits, so it lacks this factor.
  attention::IndexReporter reporter;
  int first_token;  // the first row's number in a report
};

// out = sums * factor
struct ScaledSums {
  RowSpace space;
  Rows sums, out;
  const float* factor;
};

Status run_cross_entropy(const CrossEntropy& problem, const DeviceInfo& device, cudaStream_t stream);
Status run_scale_sums(const ScaledSums& problem, cudaStream_t stream);

}  // namespace flash_ext
