// Rotary position embedding. Each pair of channels (first, second) becomes
//   (first * cos - second * sin, second * cos + first * sin)
// and the channels after the last pair pass through.
#pragma once

#include <cuda_runtime_api.h>

#include "common/rows.h"
#include "common/status.h"

namespace flash_ext {

struct Rope {
  RowSpace space;
  Rows x, cos, sin, out;
  int pairs;
  bool interleaved;  // pair i is channels (2i, 2i + 1), not (i, pairs + i)
  bool full_tables;  // the tables hold an entry for each channel, not for each pair
  bool transposed;   // apply the transposed map, which is the backward pass
};

Status run_rope(const Rope& problem, cudaStream_t stream);

}  // namespace flash_ext
