// RMSNorm and then the rotation, of queries and keys in one launch.
#pragma once

#include "norm/norm.h"

namespace flash_ext {

// The queries or the keys. The norm's result is rounded to x's type before it is rotated.
struct RotatedNorm : NormProblem {
  Rows cos, sin, out;
};

struct QkNormRope {
  RotatedNorm sides[2];  // of one width
  int head_dim;          // each run of this many channels in a row is rotated by the same tables
  int pairs;             // this and the next two are as in Rope
  bool interleaved;
  bool full_tables;
  bool round_before_weight;
};

// The kernel exists for aligned rows of one 16-bit type that a team can hold, in heads of whole pieces,
// with tables in that type or fp32.
bool has_kernel(const QkNormRope& problem);

Status run_qk_norm_rope(const QkNormRope& problem, cudaStream_t stream);

}  // namespace flash_ext
