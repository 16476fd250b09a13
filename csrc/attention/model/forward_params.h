// What the forward kernels are given.
#pragma once

#include "attention/model/eight_bit_codes.h"
#include "attention/model/int4_cache.h"
#include "attention/model/parts.h"

namespace flash_ext::attention {

// With a cache, the origins of `k` and `v` are pages, and the problem's key length is the capacity. With an
// INT4 cache they are the call's new tokens, which are appended afterwards.
struct ForwardParams : Params {
  float* lse;  // (batch, heads_q, seqlen_q)
  CacheIndices cache = {};
  const bool* wrong_sequences = nullptr;  // if an earlier kernel has checked the pages
  Int4Cache int4 = {};
  Parts parts = {};
  EightBitCodes codes = {};

  // For the kernels that read every source by its pages. Tensors have a full page for each sequence, and
  // packed sequences all lie in the same one.
  ForwardParams with_pages() const {
    ForwardParams paged = *this;
    if (problem.source == KeySource::kCache) return paged;
    paged.cache = {{nullptr, 1, problem.sequences, Divisor(max_of(problem.seqlen_k(), 1))},
                   problem.seqlen_k()};
    if (problem.packed) paged.k.batch_stride = paged.v.batch_stride = 0;
    return paged;
  }
};

}  // namespace flash_ext::attention
