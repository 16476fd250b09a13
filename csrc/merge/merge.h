// merge_attn: out = sum of softmax(lses)[part] * outs[part], for each row.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include "common/rows.h"
#include "common/status.h"

namespace flash_ext {

// Every lse, and every gradient of one, is rows of a single fp32 element.
struct MergePart {
  Rows out, lse;
};

struct MergeProblem {
  RowSpace space;    // Its width may be 0.
  MergePart* table;  // GPU memory of merge_table_bytes(), which the launch fills
};

struct MergeForward : MergeProblem {
  Rows out, lse;
};

struct MergeBackward : MergeProblem {
  Rows dout, dlse;                      // dlse may be absent.
  Rows douts, dlses;                    // the first part's gradients
  uint64_t douts_stride, dlses_stride;  // bytes from one part's gradients to the next's
};

// So many parts are described in the kernel's parameters. More are described in a table.
constexpr size_t kMaxListedParts = 16;

constexpr size_t merge_table_bytes(size_t parts) {
  return parts > kMaxListedParts ? parts * sizeof(MergePart) : 0;
}

Status run_merge(const MergeForward& problem, const std::vector<MergePart>& parts, cudaStream_t stream);
Status run_merge(const MergeBackward& problem, const std::vector<MergePart>& parts, cudaStream_t stream);

}  // namespace flash_ext
