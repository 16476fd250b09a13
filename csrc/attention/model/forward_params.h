// What the forward kernels are given.
#pragma once

#include "attention/model/cache.h"
#include "attention/model/parts.h"

namespace flash_ext::attention {

// With a cache, the origins of `k` and `v` are pages, and the problem's key length is the capacity. Where
// they hold INT4 codes, an element is four of those.
struct ForwardParams : Params {
  float* lse;  // (batch, heads_q, seqlen_q)
  CacheIndices cache = {};
  const bool* wrong_sequences = nullptr;  // if an earlier kernel has checked the pages
  Coding k_coding = {}, v_coding = {};
  Parts parts = {};
};

}  // namespace flash_ext::attention
