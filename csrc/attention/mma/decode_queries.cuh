// The rows of a decoding CTA: a few queries, each with all the heads that share its KV head.
#pragma once

#include "attention/mma/decode_steps.cuh"
#include "attention/plan/decode_plan.h"
#include "attention/tile/logits.cuh"

namespace flash_ext::attention::mma {

// A product always has 16 rows. With eight queries, nothing looks at the other half.
template <int kQueries, int kKeys>
struct DecodeScores : Fragment<16, kKeys> {
  template <class Visit>
  FLASH_EXT_DEVICE void for_each(Visit visit) {
    Fragment<16, kKeys>::for_each([&](float& score, int r, int c) {
      if (r < kQueries / 8) visit(score, r, c);
    });
  }
};

// It lives in shared memory, which leaves the registers to the keys and values.
template <class Config>
struct DecodeQueries {
  using Keys = LaneShare<Config, Cached::kKeys>;
  static constexpr int kCount = Config::kTiles.queries;
  static constexpr int kOwn = kCount / 8;  // the rows of a thread

  struct alignas(16) Row {
    int head;
    int query;   // counted from an entry's first
    Range seen;  // within the segment
    AlibiRow alibi;
  };

  int kv_head;
  int first_row;  // among the rows of its KV head
  Row rows[kCount];
  uint4 operands[Keys::kWidth / 16][32];

  // By one warp, once.
  FLASH_EXT_DEVICE void find(const Problem& problem, int kv_head_index, int tile) {
    const int group = problem.group_size(), row = tile * kCount + threadIdx.x;
    if (threadIdx.x == 0) kv_head = kv_head_index, first_row = row;
    if (threadIdx.x >= kCount) return;
    rows[threadIdx.x].head = kv_head_index * group + row % group;
    rows[threadIdx.x].query = row / group;
  }

  FLASH_EXT_DEVICE int real_rows(const Problem& problem, const DecodeEntry& entry) const {
    return min((entry.queries.end - entry.queries.begin) * problem.group_size() - first_row, kCount);
  }

  // The other rows repeat the last query.
  static FLASH_EXT_DEVICE int query_of(const Row& row, const DecodeEntry& entry) {
    return min(entry.queries.begin + row.query, entry.queries.end - 1);
  }

  FLASH_EXT_DEVICE Range keys_in(const Segment& segment) const {
    return segment.keys &
           segment.band.seen_by_any({query_of(rows[0], segment), query_of(rows[kCount - 1], segment) + 1});
  }

  // Brings an entry's queries into L2. The second warp does it.
  FLASH_EXT_DEVICE void prefetch(const DecodeParams& params, const DecodeEntry& entry) const {
    constexpr int kLineWidth = 64;
    if (threadIdx.x / 32 != 1) return;
    const Row& row = rows[threadIdx.x % kCount];
    for (int channel = threadIdx.x % 32 / kCount * kLineWidth; channel < params.problem.dims.qk;
         channel += 32 / kCount * kLineWidth) {
      prefetch_to_l2(params.q.at(entry.origin, row.head, query_of(row, entry)) + channel);
    }
  }

  // By the whole CTA, between two barriers.
  FLASH_EXT_DEVICE void load(const DecodeParams& params, const Segment& segment) {
    const int lane = threadIdx.x % 32;
    constexpr int kBlocks = Keys::kWidth / 16, kWarps = DecodeTiles::kWarps;
    if (threadIdx.x >= 32 * kWarps) return;
#pragma unroll
    for (int first = 0; first < kBlocks; first += kWarps) {
      const int block = first + threadIdx.x / 32 % kWarps;
      const auto word = [&](int r, int pair) {
        const uint16_t* const q = params.q.at(segment.origin, own(r).head, query_of(own(r), segment));
        const int low = Keys::channel(Keys::in_pair(2 * block + pair, 0));
        const int high = Keys::channel(Keys::in_pair(2 * block + pair, 1));
        return low < params.problem.dims.qk ? q[low] | uint32_t{q[high]} << 16 : 0;
      };
      if (block < kBlocks)
        operands[block][lane] = {word(0, 0), word(kOwn - 1, 0), word(0, 1), word(kOwn - 1, 1)};
    }

    if (threadIdx.x >= kCount) return;
    Row& row = rows[threadIdx.x];
    const Options& options = params.options;
    const int query = query_of(row, segment);
    row.seen = segment.band.seen_by(query) & segment.keys;
    if (options.key_ranges.data != nullptr)
      row.seen = row.seen & options.key_ranges.of(segment.origin, query);
    if (options.slopes.data != nullptr && !segment.seen.empty())
      row.alibi = {options.slopes.of(segment.sequence, row.head),
                   query + segment.band.cols - segment.band.rows};
  }

  FLASH_EXT_DEVICE void read(Operand& block, int index) const {
    const uint4 words = operands[index][threadIdx.x % 32];
    block[0] = words.x, block[1] = words.y, block[2] = words.z, block[3] = words.w;
  }

  FLASH_EXT_DEVICE const Row& own(int r) const { return rows[FragmentCoords::of_warp(0, 0).row(r)]; }
};

// Stands in for ScoreTile in `apply_options`. It reads no global memory, which would wait for the next keys.
template <class Config>
struct DecodeTile {
  const Options& options;
  const DecodeQueries<Config>& queries;
  int col;
  Range keys;  // that are read from the same source as this step

  // A 16-bit cache has one source, and a row's own range lies within it.
  FLASH_EXT_DEVICE Range seen_by(int r) const {
    return Config::kInt4 ? queries.own(r).seen & keys : queries.own(r).seen;
  }
  FLASH_EXT_DEVICE FragmentCoords coords() const { return FragmentCoords::of_warp(0, col); }
  FLASH_EXT_DEVICE AlibiRow alibi_of(int r) const { return queries.own(r).alibi; }
};

template <int kQueries, int kKeys, class Config>
FLASH_EXT_DEVICE void apply_masks(DecodeScores<kQueries, kKeys>& scores, const DecodeTile<Config>& tile) {
  const FragmentCoords coords = tile.coords();
  const Range seen[] = {tile.seen_by(0), tile.seen_by(kQueries / 8 - 1)};
  if (__all_sync(kWholeWarp, (seen[0] & seen[1]).holds({tile.col, tile.col + kKeys}))) return;
  scores.for_each([&](float& score, int r, int c) {
    if (coords.col(c) < seen[r].begin || coords.col(c) >= seen[r].end) score = -INFINITY;
  });
}

}  // namespace flash_ext::attention::mma
