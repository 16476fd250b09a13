// Whose turn it is at the tensor cores, in forward.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

namespace flash_ext::attention::sm90 {

// Consumers start their products one after another, so that one's exponentials run under the next one's
// products. Consumer i waits on named barrier i + 1 for the consumer before it to pass the turn.
// Where turns are not `taken`, both calls do nothing.
template <int kConsumers>
class Turns {
 public:
  FLASH_EXT_DEVICE Turns(int consumer, bool taken)
      : taken_(kConsumers > 1 && taken),
        own_(consumer + 1),
        next_(consumer + 1 == kConsumers ? 1 : consumer + 2) {
    if (consumer + 1 == kConsumers) pass();
  }

  FLASH_EXT_DEVICE void wait() const {
    if (!taken_) return;
    cutlass::arch::NamedBarrier::sync(kThreads, static_cast<BarrierId>(own_));
    keep_accesses_in_place();
  }
  FLASH_EXT_DEVICE void pass() const {
    if (!taken_) return;
    keep_accesses_in_place();
    cutlass::arch::NamedBarrier::arrive(kThreads, static_cast<BarrierId>(next_));
  }

 private:
  using BarrierId = cutlass::arch::ReservedNamedBarriers;  // CUTLASS would add an offset to a plain integer.
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  bool taken_;
  int own_;
  int next_;
};

}  // namespace flash_ext::attention::sm90
