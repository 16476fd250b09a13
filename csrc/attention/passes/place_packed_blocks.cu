// One CTA cuts the packed sequences into blocks and sorts those, roughly, from the longest to the shortest.
// The order among equals varies, which changes no result.
#include "attention/passes/passes.h"
#include "attention/tile/fragment.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kClasses = 33;  // of length: its leading zeros

// Takes each thread's end, and gives it the run from the largest end before it. So offsets never decrease.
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

// Calls visit(place, blocks) with the first block of every sequence.
template <class Visit>
FLASH_EXT_DEVICE void for_each_sequence(const Params& params, const Schedule& schedule, Visit visit) {
  const Problem& problem = params.problem;
  const Packing& packing = params.options.packing;
  int query_carry = 0, key_carry = 0;
  for (int first = -1; first <= problem.sequences; first += kThreads) {
    const int sequence = first + threadIdx.x;
    const auto end_of = [&](const int* offsets, int tokens) {
      return sequence < problem.sequences ? clamped(offsets[sequence + 1], 0, tokens) : tokens;
    };
    const Range queries = follow_on(end_of(packing.query_offsets, problem.seqlen_q()), query_carry);
    const Range keys = follow_on(end_of(packing.key_offsets, problem.seqlen_k()), key_carry);
    const Band band = Band::of_window(queries.end - queries.begin, keys.end - keys.begin, packing.window_left,
                                      packing.window_right);
    BlockPlace place = schedule.rows_are_queries
                           ? BlockPlace{band, sequence, 0, queries.begin, keys.begin}
                           : BlockPlace{band.transposed(), sequence, 0, keys.begin, queries.begin};
    if (sequence < 0 || sequence >= problem.sequences) place.band.cols = 0;
    if (place.band.rows > 0) visit(place, ceil_div(place.band.rows, schedule.block_rows));
  }
}

__global__ void __launch_bounds__(kThreads)
    place_packed_blocks_kernel(const __grid_constant__ Params params,
                               const __grid_constant__ Schedule schedule) {
  __shared__ int next_slot[kClasses + 1];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (threadIdx.x <= kClasses) next_slot[threadIdx.x] = 0;

  for_each_sequence(params, schedule, [&](const BlockPlace& place, int blocks) {
    atomicAdd(&next_slot[__clz(place.band.cols) + 1], blocks);
  });
  __syncthreads();
  if (threadIdx.x == 0) {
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
