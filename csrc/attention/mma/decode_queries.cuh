// The rows of a decoding CTA: a few queries, each with all the heads that share its KV head.
#pragma once

#include "attention/mma/cached_rows.cuh"
#include "attention/plan/decode_plan.h"
#include "attention/tile/logits.cuh"

namespace flash_ext::attention::mma {

FLASH_EXT_DEVICE int warps_of_cta() { return blockDim.x / 32; }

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
  using Keys = CachedRows<Config, Cached::kKeys>;
  static constexpr int kCount = Config::kTiles.queries;
  static constexpr int kOwn = kCount / 8;  // the rows of a thread

  struct alignas(16) Row {
    int head;
    int query;
    Range seen;    // within the segment
    int diagonal;  // the key at the query's own position
    float slope;
  };

  int kv_head;
  int count;  // of real rows; the rest repeat the last
  Row rows[kCount];
  uint4 operands[Keys::kWidth / 16][32];

  // By one warp, once.
  FLASH_EXT_DEVICE void find(const Problem& problem, int kv_head_index, int tile) {
    const int group = problem.group_size(), first = tile * kCount;
    const int real = min(problem.seqlen_q() * group - first, kCount);
    if (threadIdx.x == 0) kv_head = kv_head_index, count = real;
    if (threadIdx.x >= kCount) return;
    const int row = first + min(static_cast<int>(threadIdx.x), real - 1);
    rows[threadIdx.x].head = kv_head_index * group + row % group;
    rows[threadIdx.x].query = row / group;
  }

  FLASH_EXT_DEVICE Range keys_in(const Segment& segment) const {
    return segment.keys & segment.held.band.seen_by_any({rows[0].query, rows[kCount - 1].query + 1});
  }

  // Brings a sequence's queries into L2. The second warp does it.
  FLASH_EXT_DEVICE void prefetch(const DecodeParams& params, int sequence) const {
    constexpr int kLineWidth = 64;
    if (threadIdx.x / 32 != 1) return;
    const Row& row = rows[threadIdx.x % kCount];
    for (int channel = threadIdx.x % 32 / kCount * kLineWidth; channel < params.problem.dims.qk;
         channel += 32 / kCount * kLineWidth) {
      prefetch_to_l2(params.q.at(sequence, row.head, row.query) + channel);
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
        const uint16_t* const q = params.q.at(segment.sequence, own(r).head, own(r).query);
        const int low = Keys::channel_in(2 * block + pair, 0), high = Keys::channel_in(2 * block + pair, 1);
        return low < params.problem.dims.qk ? q[low] | uint32_t{q[high]} << 16 : 0;
      };
      if (block < kBlocks)
        operands[block][lane] = {word(0, 0), word(kOwn - 1, 0), word(0, 1), word(kOwn - 1, 1)};
    }

    if (threadIdx.x >= kCount) return;
    Row& row = rows[threadIdx.x];
    const Band& band = segment.held.band;
    const KeyRanges& ranges = params.options.key_ranges;
    const AlibiSlopes& slopes = params.options.slopes;
    row.seen = band.seen_by(row.query) & segment.keys;
    if (ranges.data != nullptr) row.seen = row.seen & ranges.of(segment.sequence, row.query);
    row.diagonal = row.query + band.cols - band.rows;
    if (slopes.data != nullptr) row.slope = slopes.data[segment.sequence * slopes.batch_stride + row.head];
  }

  FLASH_EXT_DEVICE void read(Operand& block, int index) const {
    const uint4 words = operands[index][threadIdx.x % 32];
    block[0] = words.x, block[1] = words.y, block[2] = words.z, block[3] = words.w;
  }

  // As `apply_options` does where a tile's rows are one head's.
  template <class Scores>
  FLASH_EXT_DEVICE void apply_options(Scores& scores, const Options& options, int first_key) const {
    const FragmentCoords coords = FragmentCoords::of_warp(0, first_key);
    if (options.cap_factor != 0.f) cap_scores(scores, options.cap_factor);
    if (options.slopes.data != nullptr) {
      scores.for_each([&](float& score, int r, int c) {
        const auto distance = static_cast<float>(own(r).diagonal - coords.col(c));
        score = fmaf(-own(r).slope, fabsf(distance), score * options.to_logits);
      });
    }
    const Range seen[] = {own(0).seen, own(kOwn - 1).seen}, clear = seen[0] & seen[1];
    if (__any_sync(kWholeWarp, first_key < clear.begin || first_key + Config::kTiles.keys > clear.end)) {
      scores.for_each([&](float& score, int r, int c) {
        if (coords.col(c) < seen[r].begin || coords.col(c) >= seen[r].end) score = -INFINITY;
      });
    }
  }

 private:
  FLASH_EXT_DEVICE const Row& own(int r) const { return rows[FragmentCoords::of_warp(0, 0).row(r)]; }
};

}  // namespace flash_ext::attention::mma
