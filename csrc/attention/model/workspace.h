// The scratch memory of a call. Its size and every offset into it come from here.
#pragma once

#include <cstdint>

#include "attention/model/params.h"
#include "attention/model/stored_scores.h"

namespace flash_ext::attention {

// A part of a workspace. One of no bytes is absent.
struct Part {
  int64_t offset = 0;
  int64_t bytes = 0;

  template <class T>
  T* in(char* workspace) const {
    return bytes > 0 ? reinterpret_cast<T*>(workspace + offset) : nullptr;
  }
};

// Lays parts out one after another.
struct Workspace {
  int64_t bytes = 0;

  template <class T>
  Part reserve(int64_t count) {
    constexpr int64_t kAlignment = 128;
    const Part part{bytes, count * static_cast<int64_t>(sizeof(T))};
    bytes += round_up(part.bytes, kAlignment);
    return part;
  }
};

// What the main kernels need of each query row: P = exp2((S - shift) * scale - offset) and
// dS = P * (dP - delta). Each term is a plane of its own, so that a tile's terms load as vectors.
enum RowTerm { kOffset, kDelta, kShift, kRowTermCount };

// In the workspace, every sequence's queries start on a multiple of this and are padded to one.
inline constexpr int kQueryAlignment = 16;

FLASH_EXT_HOST_DEVICE int padded_origin(const Problem& problem, int sequence, int origin) {
  return problem.packed ? (origin / kQueryAlignment + sequence + 1) * kQueryAlignment : origin;
}

inline int padded_queries(const Problem& problem) {
  return problem.packed ? padded_origin(problem, problem.sequences + 1, problem.seqlen_q())
                        : round_up(problem.seqlen_q(), kQueryAlignment);
}

// The height of the blocks in which the passes around backward's main launches take the queries.
inline constexpr int kPassRows = 64;

// Where a query's share of its sink's gradient is: (head, origin, row).
FLASH_EXT_HOST_DEVICE int64_t sink_share_index(const Problem& problem, int origin, int head, int row) {
  const int64_t queries = problem.seqlen_q();
  return head * queries * problem.batch + origin * (problem.packed ? 1 : queries) + row;
}

// A gradient goes to `rounded`, or to `partials` when several CTAs each make a share of it.
struct GradientTensor {
  HalfTensor rounded;
  HeadTensor<float> partials;
  int64_t split_stride;
  int width;
};

struct BackwardTensors {
  int* any_shift;             // not 0 if some query has one
  HeadTensor<float> terms;    // (padded origin, head, RowTerm, query)
  HeadTensor<float> dq_sums;  // by padded origin; each 16 queries are in the order of a warp's fragment
  int most_unsummed_keys;     // A sequence with no more has no such sums: its one block of keys stores dQ.
  GradientTensor dq, dk, dv;
  float* sink_shares;  // with sinks
  int* any_sensitive;
  bool* sensitive;  // laid out as lse is: whether a query's delta is to be corrected
  StoredScores stored;
};

struct StoredParts {
  Part scores, sums;
  int strips_per_head;
};

struct BackwardParts {
  Part any_shift, terms, dq_sums, dk_partials, dv_partials, sink_shares;
  int most_unsummed_keys = -1;
  Part any_sensitive = {}, sensitive = {};
  StoredParts stored = {};

  // With `splits` > 1, that many CTAs share a key block's queries and each leaves an fp32 partial sum.
  static BackwardParts of(const Problem& problem, int splits, bool sums_dq, int most_unsummed_keys,
                          Workspace& workspace) {
    sums_dq &= problem.seqlen_k() > most_unsummed_keys;
    const int64_t queries = int64_t{problem.batch} * problem.heads_q * padded_queries(problem);
    const int64_t partial_rows = splits > 1 ? splits * key_rows(problem) : 0;
    return {workspace.reserve<int>(1),
            workspace.reserve<float>(queries * kRowTermCount),
            workspace.reserve<float>(sums_dq ? queries * problem.dims.qk : 0),
            workspace.reserve<float>(partial_rows * problem.dims.qk),
            workspace.reserve<float>(partial_rows * problem.dims.v),
            workspace.reserve<float>(problem.has_sinks ? queries : 0),
            most_unsummed_keys};
  }

  BackwardTensors in(const BackwardParams& params) const {
    const Problem& problem = params.problem;
    const auto dense = [&](Part part, int64_t heads, int64_t rows, int64_t width, int64_t token_stride) {
      return HeadTensor<float>{part.in<float>(params.workspace),
                               problem.packed ? token_stride : heads * rows * width, rows * width, width};
    };
    const auto of_keys = [&](const HalfTensor& rounded, Part part, int width) {
      return GradientTensor{rounded, dense(part, problem.heads_kv, problem.seqlen_k(), width, width),
                            key_rows(problem) * width, width};
    };
    const int queries = padded_queries(problem), width = problem.dims.qk;
    return {any_shift.in<int>(params.workspace),
            dense(terms, problem.heads_q, kRowTermCount, queries, 1),
            dense(dq_sums, problem.heads_q, queries, width, width),
            most_unsummed_keys,
            {params.dq, {}, 0, width},
            of_keys(params.dk, dk_partials, width),
            of_keys(params.dv, dv_partials, problem.dims.v),
            sink_shares.in<float>(params.workspace),
            any_sensitive.in<int>(params.workspace),
            sensitive.in<bool>(params.workspace),
            {stored.scores.in<char>(params.workspace), stored.sums.in<float>(params.workspace),
             stored.strips_per_head, StoredScores::most_pieces(problem.band)}};
  }

 private:
  static int64_t key_rows(const Problem& problem) {
    return int64_t{problem.batch} * problem.heads_kv * problem.seqlen_k();
  }
};

}  // namespace flash_ext::attention
