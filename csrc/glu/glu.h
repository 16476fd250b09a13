// Gated linear units: out = activation(gate) * up.
#pragma once

#include <cuda_runtime_api.h>

#include "common/rows.h"
#include "common/status.h"

namespace flash_ext {

// Python passes these numbers.
enum class Activation { kSilu = 0, kGelu = 1, kGeluTanh = 2 };

struct GluProblem {
  Activation activation;
  RowSpace space;
  Rows gate, up;
};

struct GluForward : GluProblem {
  Rows out;
};

struct GluBackward : GluProblem {
  Rows dout, dgate, dup;
  bool out_replaces_dout;  // for a caller that has not kept forward's result
};

// out = x + branch * gate, where the gate may be broadcast.
struct GatedSum {
  RowSpace space;
  Rows x, branch, gate, out;
};

Status run_gated_sum(const GatedSum& problem, cudaStream_t stream);
Status run_glu(const GluForward& problem, cudaStream_t stream);
Status run_glu(const GluBackward& problem, cudaStream_t stream);

}  // namespace flash_ext
