// One CTA cuts the packed sequences into blocks and sorts those, roughly, from the longest to the shortest.
// The order among equals varies, which changes no result.
#include "attention/passes/passes.h"
#include "attention/tile/fragment.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kClasses = 33;  // of length: its leading zeros

// Takes each thread's end, and gives it the run from the largest end before it.
// `carry` is the largest end of earlier calls.
FLASH_EXT_DEVICE Range follow_on(int end, int& carry) {
  __shared__ int of_warp[kThreads / 32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    end = max(end, __shfl_up_sync(kWholeWarp, end, distance));
  const int before = __shfl_up_sync(kWholeWarp, end, 1);
  __syncthreads();  // The readers of the call before are done.
  if (lane == 31) of_warp[warp] = end;
  __syncthreads();
  int begin = max(carry, lane > 0 ? before : 0);
  for (int other = 0; other < kThreads / 32; ++other) {
    if (other < warp) begin = max(begin, of_warp[other]);
    carry = max(carry, of_warp[other]);
  }
  return {begin, max(begin, end)};
}

// The queries or the keys.
struct Side {
  const int* offsets;
  int tokens;
};

FLASH_EXT_DEVICE Side side_of(const Params& params, IndexKind kind) {
  const Packing& packing = params.options.packing;
  return kind == IndexKind::kQueryOffset ? Side{packing.query_offsets, params.problem.seqlen_q()}
                                         : Side{packing.key_offsets, params.problem.seqlen_k()};
}

struct Tokens {
  Range range;
  bool wrong;  // at either end
};

// By the whole CTA, whose threads take adjacent sequences. An offset is wrong if it lies outside the tokens
// or below a sound one before it. The sequences on both sides of it get the tokens between their sound ends.
FLASH_EXT_DEVICE Tokens find_tokens(const Params& params, IndexKind kind, int sequence, int& carry) {
  const Side side = side_of(params, kind);
  const auto offset = [&](int entry) {
    return entry < 0 ? 0 : entry > params.problem.sequences ? side.tokens : side.offsets[entry];
  };
  const int begin = offset(sequence), end = offset(sequence + 1);
  const Range range = follow_on(end > side.tokens ? 0 : end, carry);
  return {range, begin != range.begin || end != range.end};
}

// Calls visit(place, blocks) with the first block of every sequence. Returns whether this thread met a wrong
// one.
template <class Visit>
FLASH_EXT_DEVICE bool for_each_sequence(const Params& params, const Schedule& schedule, Visit visit) {
  const Problem& problem = params.problem;
  const Packing& packing = params.options.packing;
  int query_carry = 0, key_carry = 0;
  bool any_wrong = false;
  for (int first = -1; first <= problem.sequences; first += kThreads) {
    const int sequence = first + threadIdx.x;
    const auto [queries, wrong_queries] = find_tokens(params, IndexKind::kQueryOffset, sequence, query_carry);
    const auto [keys, wrong_keys] = find_tokens(params, IndexKind::kKeyOffset, sequence, key_carry);
    const Band band = Band::of_window(queries.end - queries.begin, keys.end - keys.begin, packing.window_left,
                                      packing.window_right);
    BlockPlace place = schedule.rows_are_queries
                           ? BlockPlace{band, sequence, 0, queries.begin, keys.begin}
                           : BlockPlace{band.transposed(), sequence, 0, keys.begin, queries.begin};
    if (sequence < 0 || sequence >= problem.sequences) place.band.cols = 0;
    if (wrong_queries || wrong_keys) place.band = Band::wrong(place.band.rows);
    any_wrong |= place.band.is_wrong();
    if (place.band.rows > 0) visit(place, ceil_div(place.band.rows, schedule.block_rows));
  }
  return any_wrong;
}

// By one thread, and only in a call that has a wrong offset.
FLASH_EXT_DEVICE void report_first_wrong(const Params& params) {
  for (const IndexKind kind : {IndexKind::kQueryOffset, IndexKind::kKeyOffset}) {
    const auto [offsets, tokens] = side_of(params, kind);
    for (int entry = 0, least = 0; entry <= params.problem.sequences; least = offsets[entry++]) {
      if (offsets[entry] < least || offsets[entry] > tokens)
        return params.options.packing.reporter.report({kind, {}, entry, offsets[entry], tokens});
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    place_packed_blocks_kernel(const __grid_constant__ Params params,
                               const __grid_constant__ Schedule schedule) {
  __shared__ int next_slot[kClasses + 1];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (schedule.is_idle()) return;
  if (threadIdx.x <= kClasses) next_slot[threadIdx.x] = 0;

  const bool met_wrong = for_each_sequence(params, schedule, [&](const BlockPlace& place, int blocks) {
    atomicAdd(&next_slot[__clz(place.band.cols) + 1], blocks);
  });
  const bool any_wrong = __syncthreads_or(met_wrong);  // The first thread waits for every count.
  if (threadIdx.x == 0) {
    if (any_wrong) report_first_wrong(params);
    for (int i = 0; i < kClasses; ++i) next_slot[i + 1] += next_slot[i];
  }
  for_each_sequence(params, schedule, [&](BlockPlace place, int blocks) {
    const int first = atomicAdd(&next_slot[__clz(place.band.cols)], blocks);
    const bool last_first = place.band.last_row_is_longest();
    for (int block = 0; block < blocks; ++block) {
      place.first_row = (last_first ? blocks - 1 - block : block) * schedule.block_rows;
      schedule.places[first + block] = place;
    }
  });

  const int used = next_slot[kClasses];
  for (int slot = used + threadIdx.x; slot < schedule.slots; slot += kThreads) {
    const bool in_used_run = slot < round_up(used, schedule.order.blocks);
    schedule.places[slot] = {{}, in_used_run ? BlockPlace::kUnused : BlockPlace::kPastTheEnd};
  }
}

}  // namespace

Status place_packed_blocks(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  return launch<place_packed_blocks_kernel>({1, kThreads}, stream, params, schedule);
}

}  // namespace flash_ext::attention
