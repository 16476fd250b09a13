// RMSNorm and its variants, which are all
//   out = normalize(x + residual) * (weight + weight_offset) + shift
// with some operands absent. An absent weight or shift reads as 0.
#pragma once

#include <cuda_runtime_api.h>

#include "common/device_info.h"
#include "common/rows.h"
#include "common/status.h"

namespace flash_ext {

enum class NormForm {
  kPlain,
  kResidual,   // with residual and sum
  kModulated,  // possibly with shift, and possibly centered
};

// What forward and backward have in common.
struct NormProblem {
  NormForm form;
  RowSpace space;
  Rows x, weight;
  float eps;
  float weight_offset;
  bool centered;  // subtract the mean first, as LayerNorm does
};

struct NormForward : NormProblem {
  Rows residual, shift;
  Rows out, sum;
  bool round_before_weight;
};

// x is what was normalized: in the residual form, the sum. Its statistics are computed again.
struct NormBackward : NormProblem {
  Rows dout, dsum;
  Rows dx, dx_copy;  // the copy is optional, and has another type
  // The rows form this many equal runs, and each run shares one row of weight and of shift.
  uint32_t segments;
  Rows dweight, dshift;  // dense (segments, width); optional, but dshift comes with dweight
};

int64_t workspace_floats(const NormForward& problem);
int64_t workspace_floats(const NormBackward& problem, const DeviceInfo& device);

Status run_norm(const NormForward& problem, float* workspace, cudaStream_t stream);
Status run_norm(const NormBackward& problem, const DeviceInfo& device, float* workspace, cudaStream_t stream);

}  // namespace flash_ext
