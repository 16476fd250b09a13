// An attention call without its data: all that planning needs.
#pragma once

#include "attention/model/band.h"
#include "attention/model/head_dims.h"
#include "common/dtype.h"

namespace flash_ext::attention {

// Every kernel is compiled twice. The general tier adds what works on single scores: softcap, ALiBi, bias and
// dropout.
enum class Tier { kPlain, kGeneral };

// The axes along which a mask or a bias varies.
struct ScoreAxes {
  bool batch, head, query, key;
};

// For which queries backward corrects delta by a sum of dS (tile/delta_sums.cuh). It cannot where the keys
// are only some of those that the output covers.
enum class SummedDeltas { kNever, kWhereSensitive, kAlways };

struct Problem {
  DType dtype;
  int batch;
  int heads_q;
  int heads_kv;
  HeadDims dims;
  Band band;  // rows are queries

  // Packed sequences are a batch of one. Their `band` has the sizes of the whole tensors.
  bool packed = false;
  int sequences = batch;
  bool has_key_range = false;
  bool has_sinks = false;
  bool has_mask = false;
  ScoreAxes mask_axes = {};
  Tier tier = Tier::kPlain;
  bool deterministic = false;
  SummedDeltas summed_deltas = SummedDeltas::kWhereSensitive;

  FLASH_EXT_HOST_DEVICE int seqlen_q() const { return band.rows; }
  FLASH_EXT_HOST_DEVICE int seqlen_k() const { return band.cols; }
  // Query heads that share one head of keys and values.
  FLASH_EXT_HOST_DEVICE int group_size() const { return heads_q / heads_kv; }
};

}  // namespace flash_ext::attention
