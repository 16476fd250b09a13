// One launch of an attention kernel behind a C interface. Include the kernel's launch header first.
#pragma once

#include <cmath>
#include <string>

#include "attention/run.h"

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

template <class Config>
Params params_of(const Call& call) {
  Params params{problem_of<Config>(call)};
  params.set_scale(1 / std::sqrt(call.qk_dim), 0);
  params.q = view(call.q, call.q_len, call.heads, call.qk_dim);
  params.k = view(call.k, call.k_len, call.kv_heads, call.qk_dim);
  params.v = view(call.v, call.k_len, call.kv_heads, call.v_dim);
  params.out = view(call.out, call.q_len, call.heads, call.v_dim);
  params.row_stats = call.row_stats;
  params.workspace = call.workspace;
  return params;
}

template <class Config, auto kLaunch>
struct Forward {
  static ForwardPlan plan(const Call& call) {
    return plan_forward(problem_of<Config>(call), device_of<Config>(call), Config::kTiles);
  }

  static Status run(const Call& call) {
    return run_forward({params_of<Config>(call), call.lse}, plan(call), {kLaunch}, call.stream);
  }
};

// One launch with the passes around it.
template <class Config, auto kLaunch>
struct Backward {
  static BackwardPlan plan(const Call& call) {
    return plan_backward(problem_of<Config>(call), device_of<Config>(call), Config::kDims,
                         {{Config::kGradients, Config::kTiles}});
  }

  static Status run(const Call& call) {
    const BackwardParams params{params_of<Config>(call), view(call.dout, call.q_len, call.heads, call.v_dim),
                                view(call.dq, call.q_len, call.heads, call.qk_dim),
                                view(call.dk, call.k_len, call.kv_heads, call.qk_dim),
                                view(call.dv, call.k_len, call.kv_heads, call.v_dim)};
    return run_backward(params, plan(call), {nullptr, kLaunch}, call.stream);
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
    return Steps::plan(*call).workspace.bytes;                        \
  }                                                                   \
  FLASH_EXT_EXPORT const char* name##_run(const Call* call) { return message_of(Steps::run(*call)); }
