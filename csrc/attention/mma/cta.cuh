// What a CTA is given: its shared memory and its work item.
#pragma once

#include "attention/model/work_order.h"
#include "attention/plan/family.h"
#include "attention/tile/fragment.cuh"

namespace flash_ext::attention::mma {

template <class Config, class Shared>
FLASH_EXT_DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= shared_memory_limit(Config::kFamily));
  extern __shared__ __align__(128) char mma_shared_bytes[];
  return *reinterpret_cast<Shared*>(mma_shared_bytes);
}

// For the stores at the end. The shuffle keeps the compiler from holding the item in registers until then.
FLASH_EXT_DEVICE WorkItem find_item_again(const WorkOrder& order) {
  return order[__shfl_sync(kWholeWarp, blockIdx.x, 0)];
}

}  // namespace flash_ext::attention::mma
