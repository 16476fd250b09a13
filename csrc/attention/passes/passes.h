// The small kernels that run before and after the main ones.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/plan/backward_plan.h"
#include "attention/plan/forward_plan.h"

namespace flash_ext::attention {

inline constexpr int kMostLaunches = 3;  // that make gradients, where there are no chunks

// Of backward: that of the passes, then those of the launches.
struct Schedules {
  Schedule each[kMostLaunches + 2];
  int count;
};

// These fill a schedule's tables, in this order. Placing blocks also clears its counter of tickets.
Status place_blocks(const Params& params, const Schedule& schedule, const Placement& placement,
                    cudaStream_t stream);
Status place_blocks(const Params& params, const Schedules& schedules, const ShortList& shorts,
                    cudaStream_t stream);
Status summarize_key_ranges(const Params& params, const Schedule& schedule, cudaStream_t stream);
Status summarize_mask(const Params& params, const Schedule& schedule, cudaStream_t stream);

// Fills one of the tables in params.options.bias.
Status arrange_bias(const Params& params, bool rows_are_queries, cudaStream_t stream);

// Finishes the queries whose keys were split, joining their parts in a fixed order.
Status merge_splits(const ForwardParams& params, const MergePlan& plan, cudaStream_t stream);

struct Counters {
  int* pointers[kMostLaunches + 3];  // may be null
};

// A kernel and not a memset, so that the launches on both sides of it can overlap their start-up.
Status clear_counters(const Counters& counters, cudaStream_t stream);

// The two passes over backward's queries have a CTA for each item, unless they may turn out idle: starting
// that many for nothing would take longer than the short sequences do.
inline int pass_ctas(const Schedule& schedule, int items) {
  constexpr int kMostIdleCtas = 4093;  // A prime, so that a CTA's items are of every kind.
  return schedule.has_work != nullptr ? min_of(items, kMostIdleCtas) : items;
}

// Writes each query's row terms, marks the sensitive queries, and clears the sums of dQ.
Status prepare_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream);

// Adds the partial sums of dK and dV, in a fixed order, and rounds them.
Status sum_partial_gradients(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream);

// Scales and rounds the sums of dQ.
Status round_query_gradient(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream);

// Both add in a fixed order, and need the row terms.
Status make_sink_gradient(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream);
Status make_bias_gradient(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream);

// Adds the copies of a bias's sums, in a fixed order, and rounds them.
Status round_bias_gradient(const BackwardParams& params, const BiasPlan& plan, cudaStream_t stream);

}  // namespace flash_ext::attention
