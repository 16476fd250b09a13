// How a decoding CTA finds its share of the keys, and gets memory going on them.
#pragma once

#include "attention/mma/decode_queries.cuh"
#include "attention/tile/cache_prefetch.cuh"

namespace flash_ext::attention::mma {

// By a whole warp. Each lane sums the costs of a run of entries, so the walk can start in the right run.
FLASH_EXT_DEVICE Segments find_segments(const DecodeParams& params, int worker) {
  if (params.workers.per_entry > 0) return Segments::of_split(params, worker);
  const int lane = threadIdx.x % 32, entries = params.workers.entries, run = ceil_div(entries, 32);
  int64_t own = 0;
#pragma unroll 1
  for (int index = lane * run; index < min(lane * run + run, entries); ++index) {
    own += cost_of(params.entry(index));
  }
  int64_t through_own = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, through_own, distance);
    if (lane >= distance) through_own += earlier;
  }
  Segments segments =
      Segments::of({0, entries}, __shfl_sync(kWholeWarp, through_own, 31), worker, params.workers.count);
  const int runs_before = min(__popc(__ballot_sync(kWholeWarp, through_own <= segments.begin)), 31);
  segments.index = runs_before * run;
  segments.origin = __shfl_sync(kWholeWarp, through_own - own, runs_before);
  return segments;
}

// Brings early keys of a segment into L2, by all warps but the first. Workers take different ones, or all
// would find theirs there at the same time, and leave memory idle.
FLASH_EXT_DEVICE void prefetch_first_keys(const DecodeParams& params, const Segment& segment, int head,
                                          int worker) {
  constexpr int kKeysPerWarp = 32;
  const int begin = segment.keys.begin + worker % 5 * 16 * warps_of_cta();
  const int end = min(segment.keys.end, begin + kKeysPerWarp * warps_of_cta());
  for (int key = begin + threadIdx.x - 32; key < end; key += blockDim.x - 32)
    prefetch_slot(params, segment.sequence, segment.first_slot + key, head);
}

}  // namespace flash_ext::attention::mma
