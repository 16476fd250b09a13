// Attention of a few queries to a KV cache, for every family. Memory bounds it, so mma.sync is fast enough.
//
// A CTA takes one KV head through its worker's segments. Its warps take turns at steps of keys, each with a
// softmax of its own, and meet only at the ends of a segment:
//
//     S = Q K^T     P = softmax(S)     O^T += V^T P^T
//
// O is transposed to put the queries on the narrow side of the product. K and V have one set of registers
// each, which starts to load the next step as soon as a product has read it.
#pragma once

#include "attention/mma/cta.cuh"
#include "attention/mma/decode_queries.cuh"
#include "attention/tile/partial_row.cuh"

namespace flash_ext::attention::mma {

// Config gives Arch, kFamily, kType, kDims, kInt4Keys, kInt4Values and kTiles.
template <class Config>
struct DecodeShared {
  using Keys = CachedRows<Config, Cached::kKeys>;
  using Values = CachedRows<Config, Cached::kValues>;
  static constexpr int kWarps = DecodeTiles::kWarps;

  Segments segments;
  Segment segment;
  bool has_segment;
  DecodeQueries<Config> queries;
  typename Keys::Storage keys[kWarps];
  typename Values::Storage values[kWarps];
  // Each warp's results for eight queries. The padding spreads the queries over the banks.
  PartStats stats[kWarps][8];
  float4 out[kWarps][8][Values::kWidth / 4 + 1];
};

// By a whole warp. Each lane sums the costs of a run of sequences, so the walk can start in the right run.
FLASH_EXT_DEVICE Segments find_segments(const DecodeParams& params, const Splits& splits, int worker) {
  if (splits.per_sequence > 0) return Segments::of_split(params, splits, worker);
  const int lane = threadIdx.x, batch = params.problem.batch, run = ceil_div(batch, 32);
  int64_t own = 0;
#pragma unroll 1
  for (int sequence = lane * run; sequence < min(lane * run + run, batch); ++sequence) {
    own += cost_of(params.held_by(sequence).seen);
  }
  int64_t through_own = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, through_own, distance);
    if (lane >= distance) through_own += earlier;
  }
  Segments segments =
      Segments::of({0, batch}, __shfl_sync(kWholeWarp, through_own, 31), worker, splits.workers);
  const int runs_before = min(__popc(__ballot_sync(kWholeWarp, through_own <= segments.begin)), 31);
  segments.sequence = runs_before * run;
  segments.origin = __shfl_sync(kWholeWarp, through_own - own, runs_before);
  return segments;
}

template <class Config>
struct DecodeWarp {
  using Shared = DecodeShared<Config>;
  using Arch = typename Config::Arch;
  static constexpr int kQueries = Config::kTiles.queries;
  static constexpr int kKeys = Config::kTiles.keys;
  static constexpr int kRound = kKeys * Shared::kWarps;
  static constexpr int kWidth = Shared::Values::kWidth;
  using Scores = DecodeScores<kQueries, kKeys>;

  const DecodeParams& params;
  const Splits& splits;
  Shared& shared;
  int worker;
  const Segment& segment = shared.segment;
  const int warp = uniform(threadIdx.x / 32);

  typename Shared::Keys keys{params, shared.keys[warp]};
  typename Shared::Values values{params, shared.values[warp]};
  OnlineSoftmax<kQueries / 8> softmax;
  Fragment<kWidth, kQueries> out;  // Row r of a thread is its r-th channel.

  FLASH_EXT_DEVICE void run() {
    const Range range = shared.queries.keys_in(segment);
    const int head = shared.queries.kv_head;
    int key = range.begin + warp * kKeys;
    Place next{};
    if (key < range.end) {
      const Place place = params.pages.nearest(locate(key, range));
      next = locate(key + kRound, range);
      keys.load(place, head, true);
      values.load(place, head, true);
    }
    shared.queries.load(params, segment);
    softmax.clear();
    out.clear();
    __syncthreads();  // Every warp waits for the queries.

    for (; key < range.end; key += kRound) {
      const bool more = key + kRound < range.end;
      keys.arrive();
      values.arrive();
      const Place place = params.pages.nearest(next);
      next = locate(key + 2 * kRound, range);
      // INT4 takes long to decode, and leaves registers for a second step.
      if constexpr (Config::kInt4Values) values.load(place, head, more);
      Scores scores = score();
      keys.load(place, head, more);

      shared.queries.apply_options(scores, params.options, key);
      rescale(softmax.update(scores, params.scale.base2));
      accumulate(scores);
      if constexpr (!Config::kInt4Values) values.load(place, head, more);
    }
    finish();
  }

  // This lane's key of a step. Past the end the last key repeats, so unused slots are never read.
  FLASH_EXT_DEVICE Place locate(int first_key, Range range) const {
    const int key = min(first_key + static_cast<int>(threadIdx.x % kKeys), range.end - 1);
    const auto [entry, row] = params.pages.find(segment.sequence, segment.held.first_slot + key);
    // With a plain `?:`, writing the other value would wait for all loads in flight.
    uint32_t page[] = {static_cast<uint32_t>(segment.sequence)};
    load_once(page, params.pages.table + entry, params.pages.table != nullptr);
    return {static_cast<int>(page[0]), row};
  }

  FLASH_EXT_DEVICE Scores score() {
    Scores scores;
    scores.clear();
#pragma unroll
    for (int block = 0; block < Shared::Keys::kWidth / 16; ++block) {
      Operand queries;
      shared.queries.read(queries, block);
#pragma unroll
      for (int row = 0; row < kKeys / 8; ++row) {
        Arch::template multiply_add<Config::kType>(scores.blocks[0][row], queries,
                                                   keys.along_row(row, 2 * block),
                                                   keys.along_row(row, 2 * block + 1));
      }
    }
    return scores;
  }

  // A query is a row of the scores, and a column of `out`.
  FLASH_EXT_DEVICE void rescale(const RowFactors<kQueries / 8>& factors) {
    if (!__any_sync(kWholeWarp, factors.of_row[0] != 1.f || factors.of_row[kQueries / 8 - 1] != 1.f)) return;
    float of_col[kQueries / 4];
#pragma unroll
    for (int c = 0; c < kQueries / 4; ++c) {
      of_col[c] =
          __shfl_sync(kWholeWarp, factors.of_row[c / 2], FragmentCoords::of_warp(0, 0).col(c % 2) * 4);
    }
    out.for_each([&](float& x, int, int c) { x *= of_col[c]; });
  }

  FLASH_EXT_DEVICE void accumulate(const Scores& scores) {
    PackedFragment<Config::kType, 16, kKeys> weights;
    weights.pack(scores);
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block) {
      const Operand& right = weights.blocks[0][block];
#pragma unroll
      for (int r = 0; r < kWidth / 8; r += 2) {
        const Operand left = {values.across_rows(4 * block, r), values.across_rows(4 * block, r + 1),
                              values.across_rows(4 * block + 2, r), values.across_rows(4 * block + 2, r + 1)};
#pragma unroll
        for (int eight = 0; eight < kQueries / 8; ++eight) {
          Arch::template multiply_add<Config::kType>(out.blocks[r / 2][eight], left, right[eight],
                                                     right[eight + 2]);
        }
      }
    }
  }

  // Joins the warps' results, eight queries at a time.
  FLASH_EXT_DEVICE void finish() {
    const FragmentCoords coords = FragmentCoords::of_warp(0, 0);
#pragma unroll
    for (int eight = 0; eight < kQueries / 8; ++eight) {
      if (8 * eight >= shared.queries.count) break;
      const PartStats stats{softmax.max[eight], sum_across_row(softmax.sum[eight])};
      if (coords.first_col == 0) shared.stats[warp][coords.first_row] = stats;
#pragma unroll
      for (int r = 0; r < out.kRows; r += 4) {
#pragma unroll
        for (int c = 2 * eight; c < 2 * eight + 2; ++c) {
          shared.out[warp][coords.col(c % 2)][values.channel(r) / 4] = {out(r, c), out(r + 1, c),
                                                                        out(r + 2, c), out(r + 3, c)};
        }
      }
      __syncthreads();  // Everyone waits for every warp's results,
      store(8 * eight);
      __syncthreads();  // and then for their readers, who also read the segment.
    }
  }

  FLASH_EXT_DEVICE void store(int first_row) const {
    const int items = min(shared.queries.count - first_row, 8) * (kWidth / 4);
#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += DecodeTiles::kThreads) {
      const int row = item / (kWidth / 4), four = item % (kWidth / 4);
      const auto& query = shared.queries.rows[first_row + row];
      const RowPlace at{query.head, query.query, 4 * four};
      if (at.channel >= params.problem.dims.v) continue;
      PartialRow total{shared.stats[0][row], shared.out[0][row][four]};
#pragma unroll
      for (int other = 1; other < Shared::kWarps; ++other) {
        total.join({shared.stats[other][row], shared.out[other][row][four]}, params.scale.base2);
      }
      if (segment.is_whole()) {
        total.store_results<Config::kType>(params, segment.sequence, at);
      } else {
        total.store_part(params.problem, splits, splits.slot_of(worker, segment.starts_sequence), at);
      }
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(DecodeTiles::kThreads, Config::kTiles.ctas_per_sm)
    decode_kernel(const __grid_constant__ DecodeParams params, const __grid_constant__ Splits splits) {
  auto& shared = shared_memory<Config, DecodeShared<Config>>();
  const int ctas_per_worker = params.problem.heads_kv * splits.query_tiles;
  const int worker = blockIdx.x / ctas_per_worker, member = blockIdx.x % ctas_per_worker;
  if (threadIdx.x < 32)
    shared.queries.find(params.problem, member / splits.query_tiles, member % splits.query_tiles);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (threadIdx.x < 32) {
    const Segments segments = find_segments(params, splits, worker);
    if (threadIdx.x == 0) shared.segments = segments;
  }

  while (true) {
    if (threadIdx.x == 0) {
      const Segment& segment = shared.segment;
      shared.has_segment = shared.segments.next(params, shared.segment);
      if (shared.has_segment && segment.starts_sequence && member == 0 && splits.parts != nullptr) {
        splits.parts[segment.sequence] = {worker, 1 + segment.later_parts};
      }
    }
    __syncthreads();  // Everyone waits for that thread.
    if (!shared.has_segment) return;
    DecodeWarp<Config>{params, splits, shared, worker}.run();
  }
}

}  // namespace flash_ext::attention::mma
