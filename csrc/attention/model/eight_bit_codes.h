// Q, K and V in 8-bit integers, as a pass leaves them for the forward kernel.
//
// A code stands for scale * code, after its channel has been adjusted by the head's statistics:
//
//     q * balance        (k - mean) / balance        (v - mean) / spread
//
// `balance` gives a channel of q and k the same size in both. What the two means take off the scores and the
// output is put back at the end of a row. flash_ext/reference/eight_bits.py does the same in PyTorch.
#pragma once

#include "attention/model/params.h"

namespace flash_ext::attention {

inline constexpr int kCodeChannels = 128;  // Narrower heads are padded with zeros.
inline constexpr int kCodeKeys = 128;
inline constexpr int kCodeQueries = 64;

// Rows of 128 bytes, swizzled as the products want them in shared memory. So loading is a plain copy.
template <int kRows_>
struct alignas(128) CodeRows {
  static constexpr int kRows = kRows_;
  int8_t codes[kRows * 128];

  FLASH_EXT_HOST_DEVICE int8_t* at(int row, int col) { return &codes[row * 128 + (col ^ row % 8 * 16)]; }
};

struct QueryCodes : CodeRows<kCodeQueries> {
  float scales[kCodeQueries];
};

struct QueryTile {
  static constexpr int kRows = kCodeQueries;
  QueryCodes codes;
  float score_offsets[kCodeQueries];  // each query's score for the keys' mean; NaN if it is not finite
};

// The keys whose scores go to the same lane of a row share a scale. NaN says that the tile is not finite.
struct KeyCodes : CodeRows<kCodeKeys> {
  float scales[4];
  float scale_of_values;
  float unused[27];  // up to the alignment; zeros, since they are copied too
};

// Transposed, since 8-bit products sum along rows only. Each 16 keys are in the order in which the lanes of a
// row hold their scores, which lets the weights stay in their lanes.
struct ValueCodes : CodeRows<kCodeChannels> {
  static constexpr int kZero = 128;  // They are unsigned.

  static FLASH_EXT_HOST_DEVICE int key_in(int col) {
    return col / 16 * 16 + col % 16 / 4 * 2 + col % 4 / 2 * 8 + col % 2;
  }
};

// These are loaded together.
struct KeyAndValueCodes {
  static constexpr int kRows = kCodeKeys;
  ValueCodes values;
  KeyCodes keys;
};

// Every sequence starts a tile.
template <class Tile>
struct CodeTiles {
  Tile* data;
  int heads, per_head;
  bool packed;

  static CodeTiles of(const Problem& problem, int heads, int rows) {
    return {nullptr, heads, rows / Tile::kRows + (problem.packed ? problem.sequences + 3 : 1),
            problem.packed};
  }
  int64_t count(const Problem& problem) const { return int64_t{problem.batch} * heads * per_head; }

  FLASH_EXT_HOST_DEVICE int index_of(int sequence, int origin, int head, int row) const {
    const int first = packed ? origin / Tile::kRows + sequence + 1 : origin * heads * per_head;
    return first + head * per_head + row / Tile::kRows;
  }
};

struct alignas(16) ChannelStatistics {
  float mean[kCodeChannels];    // 0 for queries
  float spread[kCodeChannels];  // around that; never 0
};

// Of one KV head and its queries in one sequence.
struct alignas(16) HeadStatistics {
  ChannelStatistics q, k, v;
  Range seen;  // by any query
};

struct EightBitCodes {
  CodeTiles<QueryTile> queries;
  CodeTiles<KeyAndValueCodes> keys;
  HeadStatistics* statistics;

  static int64_t count_of_statistics(const Problem& problem) {
    return int64_t{problem.sequences + 2} * problem.heads_kv;
  }
  FLASH_EXT_HOST_DEVICE HeadStatistics& statistics_of(int sequence, int kv_head) const {
    return statistics[int64_t{sequence + 1} * keys.heads + kv_head];
  }
};

}  // namespace flash_ext::attention
