// One launch of an attention kernel behind a C interface. Include the kernel's launch header first.
#pragma once

#include <cmath>
#include <string>

#include "attention/passes/passes.h"
#include "attention/plan/plan.h"

namespace flash_ext::attention::tuning {

// As `Call` in library.py. Tensors are contiguous, and (batch, seq, heads, dim).
struct Call {
  int batch, q_len, k_len, heads, kv_heads, qk_dim, v_dim, causal, sm_count, l2_bytes;
  uint16_t *q, *k, *v, *dout, *out, *dq, *dk, *dv;
  float* lse;
  RowStats* row_stats;
  char* workspace;
  cudaStream_t stream;
};

template <class Config>
DeviceInfo device_of(const Call& call) {
  return {arch_of(Config::kFamily), call.sm_count, shared_memory_limit(Config::kFamily), call.l2_bytes};
}

template <class Config>
Problem problem_of(const Call& call) {
  const Band band = Band::of_window(call.q_len, call.k_len, -1, call.causal ? 0 : -1);
  return {Config::kType, call.batch, call.heads, call.kv_heads, {call.qk_dim, call.v_dim}, band};
}

inline HalfTensor view(uint16_t* data, int64_t rows, int64_t heads, int64_t width) {
  return {data, rows * heads * width, width, heads * width};
}

// The members that both passes have.
template <class Config, class Params>
Params params_of(const Call& call) {
  Params params{};
  params.problem = problem_of<Config>(call);
  params.scale = Scale::of(1 / std::sqrt(call.qk_dim));
  params.q = view(call.q, call.q_len, call.heads, call.qk_dim);
  params.k = view(call.k, call.k_len, call.kv_heads, call.qk_dim);
  params.v = view(call.v, call.k_len, call.kv_heads, call.v_dim);
  params.out = view(call.out, call.q_len, call.heads, call.v_dim);
  params.row_stats = call.row_stats;
  return params;
}

template <class Config, auto kLaunch>
struct Forward {
  static int64_t workspace_bytes(const Call&) { return sizeof(int); }

  static Status prepare(const Call&) { return {}; }

  static Status run(const Call& call) {
    auto params = params_of<Config, ForwardParams>(call);
    params.lse = call.lse;
    params.ticket_counter = reinterpret_cast<int*>(call.workspace);
    return kLaunch(params, plan_query_blocks(params.problem, device_of<Config>(call), Config::kTiles),
                   call.stream);
  }
};

template <class Config, auto kLaunch>
struct Backward {
  static int64_t workspace_bytes(const Call& call) { return plan_of(call).workspace.bytes; }

  // Apart from `run`, because its time does not depend on the tiles.
  static Status prepare(const Call& call) {
    return prepare_backward(backward_params(call), plan_of(call).workspace, call.stream);
  }

  static Status run(const Call& call) {
    const BackwardParams params = backward_params(call);
    const BackwardPlan plan = plan_of(call);
    if (plan.launches[0].order.draws_tickets)
      FLASH_EXT_RETURN_IF_ERROR(reset_ticket_counter(plan.workspace.ticket_counters(params), call.stream));
    FLASH_EXT_RETURN_IF_ERROR(kLaunch(params, plan, 0, call.stream));
    return plan.splits > 1 ? sum_partial_gradients(params, plan.workspace, plan.splits, call.stream)
                           : Status{};
  }

 private:
  static BackwardParams backward_params(const Call& call) {
    auto params = params_of<Config, BackwardParams>(call);
    params.dout = view(call.dout, call.q_len, call.heads, call.v_dim);
    params.dq = view(call.dq, call.q_len, call.heads, call.qk_dim);
    params.dk = view(call.dk, call.k_len, call.kv_heads, call.qk_dim);
    params.dv = view(call.dv, call.k_len, call.kv_heads, call.v_dim);
    params.workspace = call.workspace;
    return params;
  }

  static BackwardPlan plan_of(const Call& call) {
    constexpr bool kHoldsQueries = Config::kGradients == Gradients::kQuery;
    const Problem problem = problem_of<Config>(call);
    const DeviceInfo device = device_of<Config>(call);
    const BlockShape shape = Config::kTiles;
    const int splits = kHoldsQueries ? 1 : choose_splits(problem, device, shape);
    const LaunchPlan launch = kHoldsQueries ? plan_query_blocks(problem, device, shape)
                                            : plan_key_blocks(problem, device, shape, splits);
    return {
        {BackwardLaunchPlan{launch, Config::kGradients}}, 1, splits, BackwardWorkspace::of(problem, splits)};
  }
};

// Empty for success, and valid until the next call.
inline const char* message_of(const Status& status) {
  static std::string last;
  last = status.message();
  return last.c_str();
}

}  // namespace flash_ext::attention::tuning

#define FLASH_EXT_EXPORT extern "C" __attribute__((visibility("default")))

#define FLASH_EXT_EXPORT_VARIANT(name, Steps)                         \
  FLASH_EXT_EXPORT int64_t name##_workspace_bytes(const Call* call) { \
    return Steps::workspace_bytes(*call);                             \
  }                                                                   \
  FLASH_EXT_EXPORT const char* name##_prepare(const Call* call) {     \
    return message_of(Steps::prepare(*call));                         \
  }                                                                   \
  FLASH_EXT_EXPORT const char* name##_run(const Call* call) { return message_of(Steps::run(*call)); }
