#include "int4/linear/sm90/plan.h"

#include <limits>

#include "common/integer.h"

namespace flash_ext::linear::sm90 {
namespace {

// In nanoseconds, fitted to timings of every plan on an H200. Each rises with the tokens of a CTA.
struct Time {
  double fixed, per_token;

  double with(const Plan& plan) const { return fixed + per_token * plan.tokens; }
};
constexpr Time kWaiting{85, 1.6}, kConsumerWork{118, 0.9};  // for 128 columns
constexpr Time kAddSplits{100, 7};                          // for each consumer
constexpr double kStartAndFinish = 2000;
// A cluster lies in one group of SMs, and those above two CTAs leave some of each group unused.
constexpr double kShareForLargeClusters = 0.85;

double estimated_time(const Plan& plan, const Sizes& sizes, const DeviceInfo& device) {
  const double multiplying = plan.columns_per_split(sizes.width) / 128.0 *
                             (kWaiting.with(plan) + plan.consumers * kConsumerWork.with(plan));
  const double adding = plan.splits > 1 ? plan.consumers * kAddSplits.with(plan) : 0;
  const int sms = static_cast<int>(device.sm_count * (plan.splits > 2 ? kShareForLargeClusters : 1));
  const int64_t clusters =
      ceil_div<int64_t>(sizes.outputs, plan.rows()) * ceil_div(sizes.tokens, plan.tokens);
  return ceil_div<int64_t>(clusters, max_of(sms / plan.splits, 1)) * (kStartAndFinish + multiplying + adding);
}

}  // namespace

bool is_quicker_than_mma(const Sizes& sizes) {
  return sizes.tokens > 8 || int64_t{sizes.outputs} * sizes.width > 20'000'000;
}

Plan make_plan(const Sizes& sizes, const DeviceInfo& device) {
  // A small part of a GPU may have no room for the largest clusters.
  const int most_splits = min_of(kMostSplits, ceil_div(device.sm_count, 4));
  Plan best = {};
  double least_time = std::numeric_limits<double>::infinity();
  for (int tokens = kLeastTokens; tokens <= kMostTokens; tokens *= 2) {
    for (int consumers = 1; consumers <= kMostConsumers; ++consumers) {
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
