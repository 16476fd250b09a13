// Four channels of one query's attention over some of its keys. Warps, splits and the sink all join this way.
#pragma once

#include "attention/model/forward_params.h"
#include "attention/tile/residual.cuh"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

struct RowPlace {
  int head;
  int query;  // or a line, among the parts
  int channel;
};

struct PartialRow {
  static constexpr int kChannels = 4;

  PartStats stats = {-INFINITY, 0.f};
  float4 values = {};  // not yet divided by the sum

  // Joins `count` others, whose stats and values those two functions give. The maximum comes first, so that
  // no exponential waits for another.
  template <int kUnroll, class StatsOf, class ValuesOf>
  FLASH_EXT_DEVICE void join(int count, StatsOf stats_of, ValuesOf values_of, float scale) {
    float max = stats.max;
#pragma unroll kUnroll
    for (int i = 0; i < count; ++i) max = fmaxf(max, stats_of(i).max);
    const float own = shrink(stats.max, max, scale);
    *this = {{max, stats.sum * own}, {values.x * own, values.y * own, values.z * own, values.w * own}};
#pragma unroll kUnroll
    for (int i = 0; i < count; ++i) {
      const PartStats theirs = stats_of(i);
      const float4 added = values_of(i);
      const float factor = shrink(theirs.max, max, scale);
      stats.sum = fmaf(theirs.sum, factor, stats.sum);
      values = {fmaf(added.x, factor, values.x), fmaf(added.y, factor, values.y),
                fmaf(added.z, factor, values.z), fmaf(added.w, factor, values.w)};
    }
  }

  // Of every `stride`-th row from `rows` on.
  template <int kUnroll>
  FLASH_EXT_DEVICE void join_rows(int count, const PartialRow* rows, int stride, float scale) {
    join<kUnroll>(
        count, [&](int i) { return rows[i * stride].stats; }, [&](int i) { return rows[i * stride].values; },
        scale);
  }

  static FLASH_EXT_DEVICE PartialRow load_part(const ForwardParams& params, RowPlace at) {
    const Parts& parts = params.parts;
    const int64_t row = int64_t{at.query} * params.problem.heads_q + at.head;
    return {parts.stats[row],
            *reinterpret_cast<const float4*>(parts.values + (row * params.problem.dims.v + at.channel))};
  }

  FLASH_EXT_DEVICE void store_part(const ForwardParams& params, RowPlace at) const {
    const Parts& parts = params.parts;
    const int64_t row = int64_t{at.query} * params.problem.heads_q + at.head;
    *reinterpret_cast<float4*>(parts.values + (row * params.problem.dims.v + at.channel)) = values;
    if (at.channel == 0) parts.stats[row] = stats;
  }

  // Once all keys have joined. Only the merge may have to save anything for backward.
  template <DType kType, bool kMayTrain>
  FLASH_EXT_DEVICE void store_results(const ForwardParams& params, int sequence, int origin, RowPlace at) {
    const float sink = sink_of(params, sequence, at.head), score = sink_score(sink, params.scale);
    // In an empty row even a sink of -inf brings the sum to 1.
    const PartialRow of_sink{{score, 1.f}};
    join_rows<1>(1, &of_sink, 0, params.scale.base2);

    const float factor = fast_reciprocal(stats.sum) * params.options.dropout.scale;
    const float out[] = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
    *reinterpret_cast<uint2*>(params.out.at(origin, at.head, at.query) + at.channel) = {
        pack_pair<kType>(out[0], out[1]), pack_pair<kType>(out[2], out[3])};
    if (kMayTrain && params.out_residual != nullptr)
      store_residual_of_four<kType>(out, params, origin, at.head, at.query, at.channel);
    if (at.channel != 0) return;
    const int64_t index = row_index(params.problem, origin, at.head, at.query);
    const RowStats row{stats.max, __log2f(stats.sum)};
    params.lse[index] = log_sum_exp(row, sink, params.scale);
    if (kMayTrain && params.row_stats != nullptr) params.row_stats[index] = row;
  }
};

}  // namespace flash_ext::attention
