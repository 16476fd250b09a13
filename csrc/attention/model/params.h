// What the kernels are given: a problem and its tensors.
#pragma once

#include <cstdint>

#include "attention/model/problem.h"

namespace flash_ext::attention {

// (batch, head, row, channel) with adjacent channels and 16-byte aligned rows. Strides count elements.
template <class Element>
struct HeadTensor {
  Element* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t row_stride;

  FLASH_EXT_HOST_DEVICE Element* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// fp16 or bf16, as the problem says.
using HalfTensor = HeadTensor<uint16_t>;

// What forward keeps of a row's softmax for backward. Their sum would lose `log2_sum` beside a huge maximum.
struct alignas(8) RowStats {
  float max;  // of the unscaled scores; -inf when the row sees no key
  float log2_sum;
};

inline constexpr float kLn2 = 0.6931471805599453f;

// The scale on the scores, which must be positive, in both bases.
struct Scale {
  float natural;
  float base2;

  static Scale of(double scale) {
    return {static_cast<float>(scale), static_cast<float>(scale / 0.6931471805599453)};
  }
};

struct ForwardParams {
  Problem problem;
  Scale scale;
  HalfTensor q, k, v, out;
  HalfTensor out_residual;  // optional: what rounding took from `out`
  float* lse;               // (batch, heads_q, seqlen_q)
  RowStats* row_stats;      // optional, likewise
  int* ticket_counter;      // scratch, when the plan draws tickets
};

struct BackwardParams {
  Problem problem;
  Scale scale;
  HalfTensor q, k, v, out, dout;
  HalfTensor out_residual;  // optional
  const RowStats* row_stats;
  const float* dlse;  // optional: (batch, heads_q, seqlen_q)
  HalfTensor dq, dk, dv;
  char* workspace;  // laid out by BackwardWorkspace
};

// Where a query's entry is in `lse`, `dlse` and `row_stats`.
FLASH_EXT_HOST_DEVICE int64_t row_index(const Problem& problem, int batch, int head, int row) {
  return (static_cast<int64_t>(batch) * problem.heads_q + head) * problem.seqlen_q() + row;
}

}  // namespace flash_ext::attention
