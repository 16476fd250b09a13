// Four channels of one query's attention over some of its keys. Warps, splits and the sink all join this way.
#pragma once

#include "attention/model/splits.h"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

struct RowPlace {
  int head;
  int query;
  int channel;
};

struct PartialRow {
  static constexpr int kChannels = 4;

  PartStats stats = {-INFINITY, 0.f};
  float4 values = {};  // not yet divided by the sum

  FLASH_EXT_DEVICE void join(const PartialRow& other, float scale) {
    const float max = fmaxf(stats.max, other.stats.max);
    const auto factor = [&](float own) { return own == max ? 1.f : fast_exp2((own - max) * scale); };
    const float mine = factor(stats.max), theirs = factor(other.stats.max);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
    stats = {max, mix(stats.sum, other.stats.sum)};
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y), mix(values.z, other.values.z),
              mix(values.w, other.values.w)};
  }

  static FLASH_EXT_DEVICE PartialRow load_part(const Problem& problem, const Splits& splits, int slot,
                                               RowPlace at) {
    const int64_t row = row_index(problem, slot, at.head, at.query);
    return {splits.stats[row],
            *reinterpret_cast<const float4*>(splits.values + (row * problem.dims.v + at.channel))};
  }

  FLASH_EXT_DEVICE void store_part(const Problem& problem, const Splits& splits, int slot,
                                   RowPlace at) const {
    const int64_t row = row_index(problem, slot, at.head, at.query);
    *reinterpret_cast<float4*>(splits.values + (row * problem.dims.v + at.channel)) = values;
    if (at.channel == 0) splits.stats[row] = stats;
  }

  // Once all keys have joined.
  template <DType kType>
  FLASH_EXT_DEVICE void store_results(const ForwardParams& params, int sequence, RowPlace at) {
    const Sinks& sinks = params.options.sinks;
    const float sink = sinks.data != nullptr ? load_element(sinks.data, at.head, sinks.dtype) : -INFINITY;
    const float score = sink_score(sink, params.scale);
    // In an empty row even a sink of -inf brings the sum to 1.
    join({{score, 1.f}}, params.scale.base2);

    const float inverse = fast_reciprocal(stats.sum);
    *reinterpret_cast<uint2*>(params.out.at(sequence, at.head, at.query) + at.channel) = {
        pack_pair<kType>(values.x * inverse, values.y * inverse),
        pack_pair<kType>(values.z * inverse, values.w * inverse)};
    if (at.channel != 0) return;
    const float top = stats.max == score ? sink : stats.max * params.scale.natural;
    params.lse[row_index(params.problem, sequence, at.head, at.query)] = fmaf(__log2f(stats.sum), kLn2, top);
  }
};

}  // namespace flash_ext::attention
