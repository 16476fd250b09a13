#include "int4/linear/sm90/plan.h"

#include <limits>

#include "common/integer.h"

namespace flash_ext::linear::sm90 {
namespace {

// In nanoseconds, fitted to timings on an H200. Each rises with the tokens of a CTA.
struct Time {
  double fixed, per_token;

  double with(const Plan& plan) const { return fixed + per_token * plan.tokens; }
};

struct Rates {
  double start_and_finish;
  Time waiting, consumer_work;  // for 128 columns
  Time storing;                 // of a consumer's results
};
// Decoding sets the pace of a few tokens, and the tensor cores that of many.
constexpr Rates kOfFewTokens{2000, {85, 1.6}, {118, 0.9}, {0, 0}};
constexpr Rates kOfManyTokens{1400, {150, 0}, {20, 2.03}, {0, 3.5}};
constexpr Time kAddTwoSplits{100, 7};  // for each consumer
constexpr Time kAddFurtherSplit{0, 3.5};

// A cluster of more than two CTAs lies in one group of SMs, and some SMs belong to none.
int clusters_at_once(int splits, const DeviceInfo& device) {
  constexpr int kGroupSms = 16;
  if (splits <= 2) return device.sm_count / splits;
  const int grouped = device.sm_count * 10 / 11;
  return grouped / kGroupSms * (kGroupSms / splits) + grouped % kGroupSms / splits;
}

double estimated_time(const Plan& plan, const Sizes& sizes, const DeviceInfo& device) {
  const Rates& rates = plan.tokens < kManyTokens ? kOfFewTokens : kOfManyTokens;
  const double multiplying = plan.columns_per_split(sizes.width) / 128.0 *
                             (rates.waiting.with(plan) + plan.consumers * rates.consumer_work.with(plan));
  const double adding = plan.splits > 1 ? plan.consumers * kAddTwoSplits.with(plan) +
                                              (plan.splits - 2) * kAddFurtherSplit.with(plan)
                                        : 0;
  const double storing = plan.consumers * rates.storing.with(plan) / plan.splits;
  const int64_t clusters =
      ceil_div<int64_t>(sizes.outputs, plan.rows()) * ceil_div(sizes.tokens, plan.tokens);
  return ceil_div<int64_t>(clusters, clusters_at_once(plan.splits, device)) *
         (rates.start_and_finish + multiplying + adding + storing);
}

}  // namespace

bool is_quicker_than_mma(const Sizes& sizes) {
  return sizes.tokens > 8 || int64_t{sizes.outputs} * sizes.width > 20'000'000;
}

Plan make_plan(const Sizes& sizes, const DeviceInfo& device) {
  Plan best = {};
  double least_time = std::numeric_limits<double>::infinity();
  // The smallest tile saves too little to be worth a second one.
  const int least_tokens = sizes.tokens > kLeastTokens ? 2 * kLeastTokens : kLeastTokens;
  for (int tokens = least_tokens; tokens <= kMostTokens; tokens *= 2) {
    const Room room = room_for(tokens);
    // A small part of a GPU may have no room for the largest clusters.
    const int most_splits = min_of(room.most_splits, ceil_div(device.sm_count, 4));
    for (int consumers = 1; consumers <= room.most_consumers; ++consumers) {
      for (int splits = 1; splits <= most_splits; ++splits) {
        const Plan plan = {tokens, consumers, splits};
        const double time = estimated_time(plan, sizes, device);
        if (time < least_time) best = plan, least_time = time;
      }
    }
  }
  return best;
}

}  // namespace flash_ext::linear::sm90
