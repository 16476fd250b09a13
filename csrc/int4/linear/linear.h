// The product of some rows with an INT4 weight, which is never unpacked in memory.
#pragma once

#include "int4/int4.h"
#include "int4/linear/mma/plan.h"
#include "int4/linear/sm90/plan.h"

namespace flash_ext::linear {

// All arrays are dense. x and the codes start on 16 bytes.
struct Problem {
  Sizes sizes;
  DType dtype;  // of x, bias and out: fp16, or from sm_80 on also bf16
  const void* x;
  Int4Rows weight;
  const void* bias;  // may be null
  void* out;
};

namespace mma {
// `parts` is (splits, tokens, outputs), where the plan has several splits.
Status run(const Problem& problem, const Plan& plan, float* parts, cudaStream_t stream);
}  // namespace mma

namespace sm90 {
// Null in a build without Hopper.
[[gnu::weak]] Status run(const Problem& problem, const Plan& plan, cudaStream_t stream);
}  // namespace sm90

}  // namespace flash_ext::linear
