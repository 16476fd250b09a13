// The scratch memory of backward. Its size and every offset into it come from here.
#pragma once

#include <cstdint>

#include "attention/model/params.h"

namespace flash_ext::attention {

// What the main kernels need of each query row: P = exp2((S - shift) * scale - offset) and
// dS = P * (dP - delta). Each term is a plane of its own, so that a tile's terms load as vectors.
enum RowTerm { kOffset, kDelta, kShift, kRowTermCount };

struct BackwardWorkspace {
  static constexpr int kMaxLaunches = 3;  // each has a ticket counter, at the start of the workspace

  int64_t term_pitch;  // floats in one plane of one head
  int64_t terms_offset;
  int64_t dk_partials_offset;
  int64_t dv_partials_offset;
  int64_t bytes;

  // With `splits` > 1, that many CTAs share a key block's queries and each leaves an fp32 partial sum.
  static BackwardWorkspace of(const Problem& problem, int splits) {
    constexpr int64_t kAlignment = 128;
    const int64_t pitch = round_up<int64_t>(problem.seqlen_q(), 4);
    const int64_t term_bytes = int64_t{4} * problem.batch * problem.heads_q * kRowTermCount * pitch;
    const int64_t partial_rows =
        splits > 1 ? int64_t{splits} * problem.batch * problem.heads_kv * problem.seqlen_k() : 0;
    const int64_t dk_offset = kAlignment + round_up(term_bytes, kAlignment);
    const int64_t dv_offset = dk_offset + 4 * partial_rows * problem.dims.qk;
    return {pitch, kAlignment, dk_offset, dv_offset, dv_offset + 4 * partial_rows * problem.dims.v};
  }

  int* ticket_counters(const BackwardParams& params) const {
    return reinterpret_cast<int*>(params.workspace);
  }

  // (batch, heads_q, RowTerm, query)
  HeadTensor<float> terms(const BackwardParams& params) const {
    return dense(params.workspace + terms_offset, params.problem.heads_q, kRowTermCount, term_pitch);
  }

  // (split * batch, heads_kv, key, channel), the split outermost
  HeadTensor<float> dk_partials(const BackwardParams& params) const {
    const Problem& problem = params.problem;
    return dense(params.workspace + dk_partials_offset, problem.heads_kv, problem.seqlen_k(),
                 problem.dims.qk);
  }
  HeadTensor<float> dv_partials(const BackwardParams& params) const {
    const Problem& problem = params.problem;
    return dense(params.workspace + dv_partials_offset, problem.heads_kv, problem.seqlen_k(), problem.dims.v);
  }

 private:
  static HeadTensor<float> dense(char* data, int64_t heads, int64_t rows, int64_t width) {
    return {reinterpret_cast<float*>(data), heads * rows * width, rows * width, width};
  }
};

}  // namespace flash_ext::attention
