// How a kernel tells the host of an index that is out of range, without stopping the GPU or waiting for it.
// It writes a record in host memory, which every later call looks at (bindings/cuda/wrong_index.cpp).
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace flash_ext::attention {

// The function that the user called, which names the arguments. As `Caller` in reference/kvcache.py.
enum class Caller : int16_t {
  kKvcache,
  kFlashKvcache,
  kFlashKvcacheByBatchIndex,
  kVarlen,
  kFlashVarlen,            // on pages, with the differences of cu_seqlens_k as lengths
  kFlashVarlenByUsedKeys,  // on pages, with seqused_k as lengths
  kLinearCrossEntropy,
};

enum class IndexKind : int16_t {
  kNone,
  kLength,
  kStart,
  kPage,
  kSharedSlot,
  kRow,
  kSharedRow,
  kQueryOffset,
  kKeyOffset,
  kTarget
};

// One store writes all of it, so the records of several threads never mix.
struct alignas(16) WrongIndex {
  IndexKind kind;
  Caller caller;
  int entry;
  int value;   // for a shared slot or row, the other sequence
  int detail;  // in a table of pages the column, and else the largest value allowed

  FLASH_EXT_HOST_DEVICE bool exists() const { return kind != IndexKind::kNone; }
};

struct IndexReporter {
  WrongIndex* record;  // null where an earlier kernel has reported on the same indices
  Caller caller;

#ifdef __CUDACC__
  // An earlier record stays, since one wrong index often causes the next.
  FLASH_EXT_DEVICE void report(WrongIndex wrong) const {
    if (record == nullptr || __ldcv(reinterpret_cast<const int*>(record)) != 0) return;
    wrong.caller = caller;
    __stwt(reinterpret_cast<int4*>(record), reinterpret_cast<const int4&>(wrong));
  }
#endif
};

}  // namespace flash_ext::attention
