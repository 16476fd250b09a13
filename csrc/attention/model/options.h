// The data of attention's options. A null pointer turns one off.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/model/band.h"
#include "attention/model/block_mask.h"
#include "attention/model/wrong_index.h"
#include "common/dtype.h"

// The options as every attention op takes them, after its other tensors. The schemas and the bindings are
// made from this list, and `Options` in flash_ext/reference/attention.py has the same order.
#define FLASH_EXT_ATTENTION_OPTIONS(TENSOR, SCALAR)                          \
  TENSOR(key_range)                                                          \
  TENSOR(mask)                                                               \
  TENSOR(bias)                                                               \
  TENSOR(alibi_slopes)                                                       \
  TENSOR(sink_logits)                                                        \
  TENSOR(dropout_seed)                                                       \
  TENSOR(block_mask)                                                         \
  TENSOR(partial_blocks)                                                     \
  SCALAR(float, double, scale)                                               \
  SCALAR(int, int64_t, window_left)  /* -1 is unbounded */                   \
  SCALAR(int, int64_t, window_right) /* causal is 0 */                       \
  SCALAR(float, double, softcap)     /* 0 is off */                          \
  SCALAR(float, double, dropout_p)                                           \
  SCALAR(bool, bool, heads_first) /* tensors are (batch, heads, seq, dim) */ \
  SCALAR(int, int64_t, block_size)                                           \
  SCALAR(int, int64_t, eight_bits) /* an EightBits */

namespace flash_ext::attention {

// Where packed sequences start. The values are the user's, and may be anything.
struct Packing {
  const int* query_offsets;
  const int* key_offsets;
  IndexReporter reporter;
};

// For the bands of sequences whose lengths are on the device.
struct Window {
  int left, right;  // a negative side is unbounded

  static Window of(int64_t left, int64_t right) {
    const auto side = [](int64_t keys) { return static_cast<int>(clamped<int64_t>(keys, -1, kMaxLength)); };
    return {side(left), side(right)};
  }

  FLASH_EXT_HOST_DEVICE Band band(int queries, int keys) const {
    return Band::of_window(queries, keys, left, right);
  }
};

// The keys that each query may see.
struct KeyRanges {
  const Range* data;
  int64_t batch_stride;

  FLASH_EXT_HOST_DEVICE Range at(int64_t index) const {
    const Range range = data[index];
    return {clamped(range.begin, 0, kMaxLength), clamped(range.end, 0, kMaxLength)};
  }
  FLASH_EXT_HOST_DEVICE Range of(int origin, int query) const { return at(origin * batch_stride + query); }
};

// One entry for each score. Strides count entries, and are 0 along a broadcast axis.
struct ScoreTensor {
  void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;
  bool in_pairs;  // keys 2i and 2i + 1 can be read together
};

// A bias that many heads read, copied into the order in which a warp's fragments want it. Read where it lies,
// each load would touch eight lines of memory.
struct BiasTable {
  static constexpr int kBlockEntries = 16 * 16;
  static constexpr int kSpareColumns = 128;  // for a tile that reaches past the end

  float*
      data;  // (batches, heads, row block, column block, half of its columns, lane, 4); null without a table
  int batches, heads, row_blocks, col_blocks;

  FLASH_EXT_HOST_DEVICE int blocks() const { return batches * heads * row_blocks * col_blocks; }

  // Both are multiples of 16. Rows of padding count as the nearest block.
  FLASH_EXT_HOST_DEVICE int index_of(int batch, int head, int row, int col) const {
    const int matrix = min_of(batch, batches - 1) * heads + min_of(head, heads - 1);
    return ((matrix * row_blocks + clamped(row / 16, 0, row_blocks - 1)) * col_blocks + col / 16) *
           kBlockEntries;
  }
};

struct Bias : ScoreTensor {
  DType dtype;
  float lowest;                          // of its type, which swallows a score as it does in eager attention
  BiasTable by_query = {}, by_key = {};  // for the kernels whose rows those are
};

// Where a main kernel of backward puts dS: in the bias's type, or added to fp32 sums.
struct BiasGradient : ScoreTensor {
  bool is_summed;
  bool like_table;  // Its sums are then in the order of Bias::by_key, and the strides do not apply.
};

struct AlibiSlopes {
  const float* data;
  int batch_stride;

  FLASH_EXT_HOST_DEVICE float of(int sequence, int head) const {
    return data[sequence * batch_stride + head];
  }
};

struct Sinks {
  const void* data;
  DType dtype;
};

// A weight is dropped when its seven random bits are below a threshold. Each 16 weights take one of two
// neighbouring thresholds at random, so that the mean rate is p.
struct Dropout {
  const uint64_t* seed;
  uint32_t threshold;      // the lower one
  uint32_t higher_chance;  // out of 2^32
  float scale = 1.f;

  static Dropout of(const uint64_t* seed, double p) {
    const auto mean_threshold = static_cast<uint64_t>(std::ldexp(p, 7 + 32));
    return {seed, static_cast<uint32_t>(mean_threshold >> 32), static_cast<uint32_t>(mean_threshold),
            p < 1 ? static_cast<float>(1 / (1 - p)) : 0.f};
  }
};

struct Options {
  Packing packing;
  Window window;
  KeyRanges key_ranges;
  Sinks sinks;
  ScoreTensor mask;  // The main kernels read its MaskTable.
  BlockMask block_mask;

  // The general tier alone reads the rest.
  Bias bias;
  BiasGradient bias_gradient;
  AlibiSlopes slopes;
  Dropout dropout;
  float cap_factor;  // scores become tanh(score * cap_factor); 0 is off
  float to_logits;   // scores are multiplied by this before bias or ALiBi is added
};

}  // namespace flash_ext::attention
