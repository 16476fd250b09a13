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

struct BiasShape {
  ScoreAxes axes = {true, true, true,
                    true};  // An axis of one entry counts as varying, and so do all without a bias.
  bool is_trained = false;
  ScoreAxes stored = {};        // the axes along which its memory varies
  bool has_half_pairs = false;  // that forward can read as they are

  bool is_shared() const { return !(axes.batch && axes.head && axes.query && axes.key); }
};

// For which queries backward corrects delta by a sum of dS (tile/delta_sums.cuh).
enum class SummedDeltas { kWhereSensitive, kAlways };

// Whether forward may round its operands to 8 bits. The last is for tests, whose calls are too small to gain.
enum class EightBits { kNever, kWhereFaster, kWherePossible };

// Where forward finds its keys and values: in tensors, or in a cache whose lengths and pages are on the
// device.
enum class KeySource { kTensors, kCache };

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
  bool has_mask = false;  // a dense one, one of blocks, or both
  bool has_dense_mask = false;
  ScoreAxes mask_axes = {};  // of that
  int block_size = 0;        // 0 without a mask of blocks
  ScoreAxes block_axes = {};
  EightBits eight_bits = EightBits::kNever;
  Tier tier = Tier::kPlain;
  bool deterministic = false;
  SummedDeltas summed_deltas = SummedDeltas::kWhereSensitive;

  KeySource source = KeySource::kTensors;
  bool values_in_keys = false;  // of a cache: they are the keys' first channels, in the same memory
  bool int4_cache = false;
  int num_splits = 0;  // 0 leaves them to the planner
  BiasShape bias = {};
  bool has_softcap = false;
  bool only_softcap = false;  // of the general tier's options
  bool has_dropout = false;
  bool may_decode = false;  // it needs nothing for backward, and has no mask, bias or dropout

  FLASH_EXT_HOST_DEVICE int seqlen_q() const { return band.rows; }
  FLASH_EXT_HOST_DEVICE int seqlen_k() const { return band.cols; }
  FLASH_EXT_HOST_DEVICE bool has_lengths_on_device() const { return packed || source == KeySource::kCache; }
  // Packed rows before the first sequence, and after the last, have the numbers just outside.
  FLASH_EXT_HOST_DEVICE bool has_sequence(int sequence) const {
    return sequence >= 0 && sequence < sequences;
  }
  // Query heads that share one head of keys and values.
  FLASH_EXT_HOST_DEVICE int group_size() const { return heads_q / heads_kv; }
};

}  // namespace flash_ext::attention
