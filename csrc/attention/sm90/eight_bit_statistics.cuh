// Estimates each channel's mean and spread from a sample of a head's rows. Any estimate gives the same
// attention but for rounding, so the sample can be small.
#pragma once

#include "attention/sm90/eight_bit_rows.cuh"

namespace flash_ext::attention::sm90::coding {

// The keys from the first that some query sees to the last. By the whole CTA, like all functions here.
FLASH_EXT_DEVICE Range keys_in_sight(const Params& params, const BlockPlace& place, int kv_head) {
  __shared__ Range hulls[2];
  const KeyRanges& ranges = params.options.key_ranges;
  const auto narrow = [&](Range& seen, Range& hull, Range items, auto range_of) {
    Range own = Range::none();
#pragma unroll 4
    for (int item = items.begin + threadIdx.x; item < items.end; item += kThreads) {
      const Range range = range_of(item);
      if (!range.empty()) own = {min(own.begin, range.begin), max(own.end, range.end)};
    }
    if (threadIdx.x == 0) hull = Range::none();
    __syncthreads();  // Everyone waits for the empty hull,
    atomicMin(&hull.begin, own.begin), atomicMax(&hull.end, own.end);
    __syncthreads();  // and then for everyone's share of it.
    seen = seen & hull;
  };
  Range seen = place.band.seen_by_any({0, place.band.rows});
  if (ranges.data != nullptr)
    narrow(seen, hulls[0], {0, place.band.rows},
           [&](int query) { return ranges.of(place.row_origin, query); });
  if (params.options.mask.data != nullptr) {
    narrow(seen, hulls[1], seen,
           [&](int key) { return Range{key, key + !is_masked(params, place.sequence, kv_head, key)}; });
  }
  return seen;
}

// The lower median of those of 128 values that are finite, or 0. The others must be +inf.
FLASH_EXT_DEVICE float median_of(const float (&values)[kRows]) {
  __shared__ float median;
  __syncthreads();  // Everyone waits for the values, and for the readers of the last median.
  if (threadIdx.x < kRows) {
    const float own = values[threadIdx.x];
    int finite = 0, rank = 0;
#pragma unroll 8
    for (int i = 0; i < kRows; ++i)
      finite += values[i] < INFINITY, rank += values[i] < own || (values[i] == own && i < threadIdx.x);
    if (rank == (finite - 1) / 2) median = finite > 0 ? own : 0.f;
  }
  __syncthreads();
  return median;
}

// Every thread gets the sums of its own channels over all rows.
FLASH_EXT_DEVICE Channels sum_over_rows(const Channels& own) {
  __shared__ Channels parts[kThreads];
  __syncthreads();  // The readers of the call before are done.
  parts[threadIdx.x] = own;
  __syncthreads();
  Channels sums{};
  for (int thread = threadIdx.x % kLanesPerRow; thread < kThreads; thread += kLanesPerRow) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sums[i] += parts[thread][i];
  }
  return sums;
}

template <DType kType>
struct Sample {
  Channels rows[kOwn];
  bool counts[kOwn];
  float count;

  // row_of(i) gives row i of the sample, or null. Rows that are far longer than most are left out.
  template <class RowOf>
  FLASH_EXT_DEVICE Sample(int width, RowOf row_of) {
    constexpr float kFarLonger = 16.f;  // squared
    __shared__ float lengths[kRows];
    const int first = threadIdx.x / kLanesPerRow * kOwn;
    uint4 pieces[kOwn];
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const uint16_t* const row = row_of(first + j);
      counts[j] = row != nullptr;
      pieces[j] = read_piece(row, threadIdx.x % kLanesPerRow * kOwn, width);
    }
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      rows[j] = widened<kType>(pieces[j]);
      Floats<1> length{};
#pragma unroll
      for (int i = 0; i < kOwn; ++i) length[0] += rows[j][i] * rows[j][i];
      length = across_lanes<Sum>(length, kLanesPerRow);
      if (threadIdx.x % kLanesPerRow == 0)
        lengths[first + j] = counts[j] ? fminf(length[0], INFINITY) : INFINITY;
    }
    const float median = median_of(lengths);
    const auto is_usual = [&](int row) { return lengths[row] / kFarLonger <= median; };
#pragma unroll
    for (int j = 0; j < kOwn; ++j) counts[j] = is_usual(first + j);
    count = max(__syncthreads_count(threadIdx.x < kRows && is_usual(threadIdx.x)), 1);
  }

  template <class Term>
  FLASH_EXT_DEVICE Channels mean_of(Term term) const {
    Channels sums{};
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) sums[i] += counts[j] ? term(rows[j][i], i) : 0.f;
    }
    sums = sum_over_rows(sums);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sums[i] /= count;
    return sums;
  }
};

// A channel that is quiet in the sample may be loud elsewhere, so none gets far less than the usual spread.
template <DType kType>
FLASH_EXT_DEVICE void estimate(const Sample<kType>& sample, bool centres, ChannelStatistics& result) {
  __shared__ float variances[kCodeChannels];
  const Channels mean = centres ? sample.mean_of([](float x, int) { return x; }) : Channels{};
  const Channels variance = sample.mean_of([&](float x, int i) { return (x - mean[i]) * (x - mean[i]); });
  Floats<1> total{};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) total[0] += variance[i];
  total = across_lanes<Sum>(total, kLanesPerRow);

  const bool writes = threadIdx.x < kLanesPerRow;
  const int first = threadIdx.x * kOwn;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (writes) variances[first + i] = variance[i] > 0.f ? variance[i] : INFINITY;
  }
  const float least = fmaxf(median_of(variances) / 4, total[0] * 0x1p-19f);
  const bool is_usable = least > 1e-30f && least < INFINITY;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (writes)
      result.mean[first + i] = mean[i],
                          result.spread[first + i] = is_usable ? sqrtf(fmaxf(variance[i], least)) : 1.f;
  }
}

// A CTA for each operand of each KV head, in each block of queries that starts a sequence.
template <DType kType>
__global__ void __launch_bounds__(kThreads)
    statistics_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Schedule blocks) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  const int operand = blockIdx.y, kv_head = blockIdx.x % problem.heads_kv,
            index = blockIdx.x / problem.heads_kv;
  const BlockPlace place = blocks.place_of(problem.packed ? index : index * blocks.order.blocks);
  if (!place.exists() || place.first_row != 0) return;

  HeadStatistics& result = params.codes.statistics_of(place.sequence, kv_head);
  const Range rows = operand == kQueries ? Range{0, place.band.rows} : keys_in_sight(params, place, kv_head);
  if (operand == kKeys && threadIdx.x == 0) result.seen = rows;
  const int width = operand == kValues ? problem.dims.v : problem.dims.qk, group = problem.group_size();
  const Sample<kType> sample(width, [&](int i) -> const uint16_t* {
    const int row = rows.begin + static_cast<int>(int64_t{2 * i + 1} * (rows.end - rows.begin) / (2 * kRows));
    if (operand == kQueries) return params.q.at(place.row_origin, kv_head * group + i % group, row);
    if (rows.empty() || is_masked(params, place.sequence, kv_head, row)) return nullptr;
    return (operand == kKeys ? params.k : params.v).at(place.col_origin, kv_head, row);
  });
  estimate(sample, operand != kQueries,
           operand == kQueries ? result.q
           : operand == kKeys  ? result.k
                               : result.v);
}

template <DType kType>
Status make_statistics(const ForwardParams& params, const Schedule& query_blocks, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const dim3 grid((problem.packed ? query_blocks.slots : problem.batch) * problem.heads_kv, kOperandCount);
  return launch<statistics_kernel<kType>>({grid, kThreads}, stream, params, query_blocks);
}

}  // namespace flash_ext::attention::sm90::coding
