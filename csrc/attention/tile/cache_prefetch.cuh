// Brings cached keys and values into L2 while a kernel still waits for the one before it, since memory would
// else rest. That kernel may yet change the indices. Then the wrong rows were fetched, and nothing else.
#pragma once

#include "attention/model/forward_params.h"

namespace flash_ext::attention {

// Of a slot within the capacity. Only Hopper starts a kernel early.
FLASH_EXT_DEVICE void prefetch_slot(const ForwardParams& params, int sequence, int slot, int head) {
#if __CUDA_ARCH__ >= 900
  constexpr uint64_t kEvictFirst = 0x12F0000000000000;
  const Place place = params.cache.pages.place_of(sequence, slot);
  if (!params.cache.pages.has(place.page)) return;
  const auto prefetch = [&](const HalfTensor& tensor, int width) {
    asm volatile(
        "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(row_at(tensor, place, head)),
        "r"(width * 2), "l"(kEvictFirst));
  };
  prefetch(params.k, params.problem.dims.qk);
  prefetch(params.v, params.problem.dims.v);
#endif
}

// The keys that the tile kernel starts with, before it is told its blocks. The CTAs share out the sequences,
// and each of `threads` takes one head of a slot.
FLASH_EXT_DEVICE void prefetch_last_keys(const ForwardParams& params, unsigned thread, unsigned threads) {
  const Problem& problem = params.problem;
  const unsigned sequence = blockIdx.x % problem.sequences;
  const unsigned row = blockIdx.x / problem.sequences * threads + thread;
  const Range held = params.cache.slots_of(sequence, problem.seqlen_q()).held;
  const int slot = held.end - 1 - row / problem.heads_kv;
  if (slot >= held.begin) prefetch_slot(params, sequence, slot, row % problem.heads_kv);
}

}  // namespace flash_ext::attention
