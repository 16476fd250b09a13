// Finds what the key ranges let each block of rows see. A warp takes a block.
#include "attention/passes/passes.h"
#include "common/fragment.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kWarps = 4;

FLASH_EXT_DEVICE void include(Range& hull, Range range) {
  if (!range.empty()) hull = {min(hull.begin, range.begin), max(hull.end, range.end)};
}

FLASH_EXT_DEVICE Range of_other_lane(Range range, int distance) {
  return {__shfl_xor_sync(kWholeWarp, range.begin, distance),
          __shfl_xor_sync(kWholeWarp, range.end, distance)};
}

// Of `count` adjacent queries.
FLASH_EXT_DEVICE BlockRanges summarize_queries(const KeyRanges& ranges, int64_t first, int count) {
  BlockRanges result{Range::none(), {0, kMaxLength}};
  for (int query = threadIdx.x; query < count; query += 32) {
    const Range range = ranges.at(first + query);
    include(result.seen, range);
    result.clear = result.clear & range;
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    include(result.seen, of_other_lane(result.seen, distance));
    result.clear = result.clear & of_other_lane(result.clear, distance);
  }
  return result;
}

// The queries, of `count` from `first` on, that see some of `keys` and that see them all.
FLASH_EXT_DEVICE BlockRanges summarize_keys(const KeyRanges& ranges, const Range* hulls, int64_t first,
                                            int count, Range keys) {
  BlockRanges result{Range::none(), Range::none()};
  int clear_queries = 0;
  const int64_t end_hull = ceil_div<int64_t>(first + count, kQueriesPerHull);
  for (int64_t hull = first / kQueriesPerHull; hull < end_hull; hull += 32) {
    unsigned hits =
        __ballot_sync(kWholeWarp, hull + threadIdx.x < end_hull && hulls[hull + threadIdx.x].overlaps(keys));
    for (; hits != 0; hits &= hits - 1) {
      const auto start = static_cast<int>((hull + __ffs(hits) - 1) * kQueriesPerHull - first + threadIdx.x);
#pragma unroll
      for (int query = start; query < start + kQueriesPerHull; query += 32) {
        const Range range = query >= 0 && query < count ? ranges.at(first + query) : Range::none();
        if (range.overlaps(keys)) include(result.seen, {query, query + 1});
        if (range.begin <= keys.begin && range.end >= keys.end) {
          include(result.clear, {query, query + 1});
          ++clear_queries;
        }
      }
    }
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    include(result.seen, of_other_lane(result.seen, distance));
    include(result.clear, of_other_lane(result.clear, distance));
    clear_queries += __shfl_xor_sync(kWholeWarp, clear_queries, distance);
  }
  if (clear_queries != result.clear.end - result.clear.begin) result.clear = Range::none();  // It has holes.
  return result;
}

__global__ void make_hulls_kernel(KeyRanges ranges, int64_t queries, Range* hulls) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t hull = int64_t{blockIdx.x} * kWarps + threadIdx.y, first = hull * kQueriesPerHull;
  if (first >= queries) return;
  const Range seen = summarize_queries(ranges, first, min_of<int64_t>(queries - first, kQueriesPerHull)).seen;
  if (threadIdx.x == 0) hulls[hull] = seen;
}

__global__ void summarize_blocks_kernel(KeyRanges ranges, const __grid_constant__ Schedule schedule) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int slot = blockIdx.x * kWarps + threadIdx.y;
  if (slot >= schedule.slots || schedule.is_idle()) return;
  const BlockPlace place = schedule.place_of(slot);
  if (!place.exists()) return;
  const Range rows{place.first_row, min(place.first_row + schedule.block_rows, place.band.rows)};
  const BlockRanges result =
      schedule.rows_are_queries
          ? summarize_queries(ranges, place.row_origin * ranges.batch_stride + rows.begin,
                              rows.end - rows.begin)
          : summarize_keys(ranges, schedule.hulls, place.col_origin * ranges.batch_stride, place.band.cols,
                           rows);
  if (threadIdx.x == 0) schedule.ranges[slot] = result;
}

LaunchShape warps(int64_t count) {
  return {static_cast<unsigned>(ceil_div<int64_t>(count, kWarps)), {32, kWarps}};
}

}  // namespace

Status summarize_key_ranges(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  const KeyRanges& ranges = params.options.key_ranges;
  if (schedule.hulls != nullptr) {
    const int64_t queries = (params.problem.batch - 1) * ranges.batch_stride + params.problem.seqlen_q();
    FLASH_EXT_RETURN_IF_ERROR(launch<make_hulls_kernel>(warps(ceil_div<int64_t>(queries, kQueriesPerHull)),
                                                        stream, ranges, queries, schedule.hulls));
  }
  return launch<summarize_blocks_kernel>(warps(schedule.slots), stream, ranges, schedule);
}

}  // namespace flash_ext::attention
