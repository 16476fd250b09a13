// What the kernels are given: a problem and its tensors.
#pragma once

#include <cstdint>

#include "attention/model/options.h"
#include "attention/model/problem.h"

namespace flash_ext::attention {

// (origin, head, row, channel) with adjacent channels and 16-byte aligned rows. Strides count elements. The
// origin is a batch entry or, when sequences are packed, a first token: then `batch_stride` is `row_stride`.
template <class Element>
struct HeadTensor {
  Element* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t row_stride;

  FLASH_EXT_HOST_DEVICE Element* at(int origin, int head, int row) const {
    return data + origin * batch_stride + head * head_stride + row * row_stride;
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

struct Params {
  Problem problem;
  Options options;
  Scale scale;           // from what the options make of the scores to logits
  float gradient_scale;  // the caller's scale, which dQ and dK take
  HalfTensor q, k, v, out;
  uint8_t* out_residual;  // optional; see tile/residual.cuh
  RowStats* row_stats;    // (batch, heads_q, seqlen_q); optional in forward
  char* workspace;        // laid out by the plan

  // `softcap` is 0 for none. Bias and ALiBi must be in `options` by now.
  void set_scale(double caller_scale, double softcap) {
    const double to_logits = softcap > 0 ? softcap : caller_scale;
    const bool adds = options.bias.data != nullptr || options.slopes.data != nullptr;
    options.cap_factor = softcap > 0 ? static_cast<float>(caller_scale / softcap) : 0.f;
    options.to_logits = static_cast<float>(to_logits);
    scale = Scale::of(adds ? 1 : to_logits);
    gradient_scale = static_cast<float>(caller_scale);
  }
};

struct BackwardParams : Params {
  HalfTensor dout, dq, dk, dv;
  const float* dlse = nullptr;  // optional: (batch, heads_q, seqlen_q)
  ScoreTensor dbias = {};       // optional, of the bias's type
  void* dsinks = nullptr;       // with sinks, of their type
};

// The output's residual holds its channels in groups of this many.
inline constexpr int kResidualGroup = 32;

FLASH_EXT_HOST_DEVICE int residual_groups(const Problem& problem) {
  return ceil_div(problem.dims.v, kResidualGroup);
}

// Where a query's entry is in `lse`, `dlse` and `row_stats`.
FLASH_EXT_HOST_DEVICE int64_t row_index(const Problem& problem, int origin, int head, int row) {
  const int64_t batch_stride = problem.packed ? 1 : int64_t{problem.heads_q} * problem.seqlen_q();
  return origin * batch_stride + int64_t{head} * problem.seqlen_q() + row;
}

}  // namespace flash_ext::attention
