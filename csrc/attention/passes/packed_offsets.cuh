// Makes sound ranges of tokens from the user's offsets, which may be anything.
#pragma once

#include "attention/model/band.h"
#include "attention/model/wrong_index.h"
#include "common/fragment.cuh"

namespace flash_ext::attention {

struct SequenceTokens {
  Range range;
  bool wrong;  // at either end
};

// The offsets of the queries or of the keys. One is wrong if it lies outside the tokens or below a sound one
// before it. The sequences on both sides of it get the tokens between their sound ends.
struct PackedOffsets {
  const int* offsets;
  int sequences;
  int tokens;
  int largest_end = 0;  // of the calls so far

  // By a whole CTA, whose threads take adjacent sequences, from -1 on and call after call.
  FLASH_EXT_DEVICE SequenceTokens find(int sequence) {
    const auto offset = [&](int entry) {
      return entry < 0 ? 0 : entry > sequences ? tokens : offsets[entry];
    };
    const int begin = offset(sequence), end = offset(sequence + 1);
    const Range range = follow_on(end > tokens ? 0 : end);
    return {range, begin != range.begin || end != range.end};
  }

  // By one thread, and only in a call that has a wrong offset on some side.
  FLASH_EXT_DEVICE void report_first_wrong(IndexKind kind, const IndexReporter& reporter) const {
    for (int entry = 0, least = 0; entry <= sequences; least = offsets[entry++]) {
      if (offsets[entry] < least || offsets[entry] > tokens)
        return reporter.report({kind, {}, entry, offsets[entry], tokens});
    }
  }

 private:
  // Takes each thread's end, and gives it the run from the largest end before it.
  FLASH_EXT_DEVICE Range follow_on(int end) {
    __shared__ int of_warp[32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      end = max(end, __shfl_up_sync(kWholeWarp, end, distance));
    const int before = __shfl_up_sync(kWholeWarp, end, 1);
    __syncthreads();  // The readers of the call before are done.
    if (lane == 31) of_warp[warp] = end;
    __syncthreads();  // Everyone waits for every warp's end.
    int of_all = lane < blockDim.x / 32 ? of_warp[lane] : 0, of_earlier = lane < warp ? of_all : 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      of_all = max(of_all, __shfl_xor_sync(kWholeWarp, of_all, distance));
      of_earlier = max(of_earlier, __shfl_xor_sync(kWholeWarp, of_earlier, distance));
    }
    const int begin = max(max(largest_end, of_earlier), lane > 0 ? before : 0);
    largest_end = max(largest_end, of_all);
    return {begin, max(begin, end)};
  }
};

}  // namespace flash_ext::attention
