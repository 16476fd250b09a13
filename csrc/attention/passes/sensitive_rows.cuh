// Finds the queries whose delta needs correcting (tile/delta_sums.cuh).
//
// Delta starts as rowsum(dO * O). Even with its residual, O is off by a small share of its size: forward
// rounds the weights, and the tensor cores' sums lose a little with every key. dQ multiplies that error by
// the keys' mean, while dQ itself goes with how much keys and values differ from each other. So the error
// counts where both have common offsets that are large beside their spread.
//
// A warp judges a run of queries by one of them and a few of its keys. Judging a run sensitive for nothing
// costs only time.
#pragma once

#include "attention/model/block.h"
#include "attention/model/workspace.h"
#include "attention/tile/residual.cuh"
#include "attention/tile/softmax.cuh"
#include "common/reduce.cuh"

namespace flash_ext::attention::sensitivity {

inline constexpr int kSamples = 4, kLanesPerSample = 32 / kSamples;

FLASH_EXT_DEVICE int lane() { return threadIdx.x % 32; }

struct Query {
  const BlockPlace& place;
  int head, row;
};

FLASH_EXT_DEVICE bool is_hidden(const Options& options, const Query& query, int key) {
  constexpr float kHidingBias = -1000.f;
  const auto index_in = [&](const ScoreTensor& tensor) {
    return query.place.sequence * tensor.batch_stride + query.head * tensor.head_stride +
           query.row * tensor.query_stride + key * tensor.key_stride;
  };
  const auto* const mask = static_cast<const uint8_t*>(options.mask.data);
  const Bias& bias = options.bias;
  const BlockMask& blocks = options.block_mask;
  return (mask != nullptr && mask[index_in(options.mask)] == 0) ||
         (blocks.states != nullptr && !blocks.shows(query.place.sequence, query.head, query.row, key)) ||
         (bias.data != nullptr && load_element(bias.data, index_in(bias), bias.dtype) < kHidingBias);
}

// Visible keys, evenly spread over a range. Each lane tries one, and then takes that of its team.
struct Samples {
  int found;
  int key;

  FLASH_EXT_DEVICE Samples(const Options& options, const Query& query, Range range) {
    const int length = range.end - range.begin, team = lane() / kLanesPerSample;
    const int tried =
        range.begin + (length < 32 ? lane() : static_cast<int>(int64_t{2 * lane() + 1} * length / 64));
    const unsigned visible = __ballot_sync(kWholeWarp, lane() < length && !is_hidden(options, query, tried));
    found = __popc(visible);
    const int rank =
        found < kSamples ? (team < found ? team : team - found) : (2 * team + 1) * found / (2 * kSamples);
    key = __shfl_sync(kWholeWarp, tried, found == 32 ? rank : __fns(visible, 0, rank + 1));
  }
};

// The keys of the last block that a mask of blocks does not hide from the query.
FLASH_EXT_DEVICE Range last_kept_block(const BlockMask& blocks, const Query& query, Range seen) {
  const int size = 1 << blocks.size_log2;
  for (int last = (seen.end - 1) / size * size; last + size > seen.begin; last -= 32 * size) {
    const int key = last - lane() * size;
    const unsigned kept = __ballot_sync(
        kWholeWarp, key + size > seen.begin && blocks.state_at(query.place.sequence, query.head, query.row,
                                                               key) > BlockMask::kHidden);
    const int first = last - (__ffs(kept) - 1) * size;
    if (kept != 0) return seen & Range{first, first + size};
  }
  return seen;
}

// The squared lengths of a common offset and of the spread around it.
struct Moments {
  float offset, spread;
};

template <DType kType>
FLASH_EXT_DEVICE float dot(uint4 a, uint4 b) {
  return OutputPiece{a, {0, 0}}.dot<kType>(b, false);
}

// Two keys have the offset in common, so their product measures it. For values, O is the offset itself.
template <DType kType>
FLASH_EXT_DEVICE void measure(const Params& params, const Query& query, int key, Moments& keys,
                              Moments& values) {
  const HeadDims dims = params.problem.dims;
  const int kv_head = query.head / params.problem.group_size();
  const int other_key = __shfl_xor_sync(kWholeWarp, key, kLanesPerSample);
  const auto row_of = [&](const HalfTensor& tensor, int row) {
    return tensor.at(query.place.col_origin, kv_head, row);
  };
  const uint16_t *const k = row_of(params.k, key), *const other_k = row_of(params.k, other_key);
  const uint16_t *const v = row_of(params.v, key), *const out = params.out.at(query.place.row_origin,
                                                                              query.head, query.row);

  Floats<4> sums = {0.f, 0.f, 0.f, 0.f};
#pragma unroll 1
  for (int channel = lane() % kLanesPerSample * kChannelsPerPiece; channel < max(dims.qk, dims.v);
       channel += kLanesPerSample * kChannelsPerPiece) {
    const uint4 own = piece_or_zero(k, channel, dims.qk), other = piece_or_zero(other_k, channel, dims.qk);
    const uint4 value = piece_or_zero(v, channel, dims.v), mean = piece_or_zero(out, channel, dims.v);
    const float common = dot<kType>(own, other), squared_mean = dot<kType>(mean, mean);
    sums[0] += common;
    sums[1] += dot<kType>(own, own) - common;
    sums[2] += squared_mean;
    sums[3] += dot<kType>(value, value) - 2.f * dot<kType>(value, mean) + squared_mean;
  }
  sums = across_lanes<Sum>(sums, 32);
  keys.spread = fmaxf(sums[1], 0.f);
  // A query also favours keys that resemble it, which moves their mean by about one channel's spread.
  keys.offset = fmaxf(sums[0], 0.f) + keys.spread / dims.qk;
  values = {sums[2], fmaxf(sums[3], 0.f)};
}

// The square of O's error, counted in what the rounding of the weights alone would cause.
template <DType kType>
FLASH_EXT_DEVICE float squared_error_of_output(float keys, float log2_sum) {
  constexpr float kLossPerKey = kType == DType::kBFloat16 ? 3e-6f : 2.4e-5f;  // 5e-9 of a sum, on Hopper
  constexpr float kLeftByResidual = 1.f / 128;
  // The roundings of the weights average out over the keys that matter, and the other two errors do not.
  const float keys_that_matter = fminf(keys, 3.f * fast_exp2(log2_sum));
  return 1.f +
         keys_that_matter * (kLossPerKey * keys * kLossPerKey * keys + kLeftByResidual * kLeftByResidual);
}

template <DType kType>
FLASH_EXT_DEVICE bool is_sensitive(const Params& params, const Query& query, float log2_sum) {
  const Options& options = params.options;
  const BlockPlace& place = query.place;
  Range seen = place.band.seen_by(query.row);
  if (options.key_ranges.data != nullptr) seen = seen & options.key_ranges.of(place.row_origin, query.row);
  if (seen.end - seen.begin < 2) return false;
  Samples samples(options, query, seen);
  if (samples.found < 2 && options.block_mask.states != nullptr)
    samples = Samples(options, query, last_kept_block(options.block_mask, query, seen));
  if (samples.found < 2) {  // What a sparse mask leaves is mostly near the diagonal.
    const int diagonal = query.row + place.band.cols - place.band.rows;
    samples = Samples(options, query, seen & Range{diagonal - 24, diagonal + 8});
  }
  if (samples.found < 2) return true;

  Moments keys, values;
  measure<kType>(params, query, samples.key, keys, values);
  const float caused = keys.offset * (values.offset / values.spread) *
                       squared_error_of_output<kType>(seen.end - seen.begin, log2_sum);
  // Eager attention's own roundings leave at least this much, in the same unit.
  return caused > 4.f * keys.spread + keys.offset / 2;
}

// Under a mask a run may span documents that have nothing in common, so it is short and judged at both ends.
FLASH_EXT_DEVICE bool has_masks(const Params& params) {
  return params.problem.has_key_range || params.problem.has_mask || params.options.bias.data != nullptr;
}

// One query can speak for many only if they see much the same keys, which early causal ones do not.
FLASH_EXT_DEVICE int run_length(const Params& params, const BlockPlace& place) {
  constexpr int kLongest = 8 * kPassRows;
  if (has_masks(params)) return kPassRows;
  const Range seen = place.band.seen_by(place.first_row / kLongest * kLongest);
  return place.band.is_full() || seen.end - seen.begin >= kLongest ? kLongest : 2 * kPassRows;
}

template <DType kType>
FLASH_EXT_DEVICE bool is_sensitive_run(const Params& params, const BlockPlace& place, int head, int rows) {
  const int own_row = place.first_row + ((lane() + 1) * rows - 1) / 32;
  const RowStats stats = params.row_stats[row_index(params.problem, place.row_origin, head, own_row)];
  const unsigned not_empty = __ballot_sync(kWholeWarp, stats.max != -INFINITY);
  const float log2_sum = across_lanes<Max>(Floats<1>{stats.log2_sum}, 32)[0];
#pragma unroll 1
  for (int end = 0; not_empty != 0 && end <= has_masks(params); ++end) {
    const int chosen = end == 0 ? 31 - __clz(not_empty) : __ffs(not_empty) - 1;
    if (is_sensitive<kType>(params, {place, head, __shfl_sync(kWholeWarp, own_row, chosen)}, log2_sum))
      return true;
  }
  return false;
}

// By a warp, for each of a pass's blocks. It does nothing unless the block starts a run.
template <DType kType>
FLASH_EXT_DEVICE void mark_run(const Params& params, const BackwardTensors& tensors, const BlockPlace& place,
                               int head) {
  const int run = run_length(params, place);
  if (place.first_row % run != 0) return;
  const int rows = min(place.band.rows - place.first_row, run);
  const bool sensitive = params.problem.summed_deltas == SummedDeltas::kAlways ||
                         is_sensitive_run<kType>(params, place, head, rows);
  bool* const marks = tensors.sensitive + row_index(params.problem, place.row_origin, head, place.first_row);
  for (int row = lane(); row < rows; row += 32) marks[row] = sensitive;
  if (sensitive && lane() == 0) *tensors.any_sensitive = 1;
}

}  // namespace flash_ext::attention::sensitivity
