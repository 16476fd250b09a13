// Attention of a few queries to many keys, for every family. Memory bounds it, so mma.sync is fast enough.
//
// A CTA takes one KV head through its worker's segments. Its warps take turns at steps of keys, each with a
// softmax of its own, and meet only at the ends of a segment:
//
//     S = Q K^T     P = softmax(S)     O^T += V^T P^T
//
// O is transposed to put the queries on the narrow side of the product. K and V have one set of registers
// each, which starts to load the next step as soon as a product has read it. An INT4 cache goes through the
// same loop twice: with its codes, and with its few tokens in 16 bits.
#pragma once

#include "attention/mma/cta.cuh"
#include "attention/mma/decode_start.cuh"
#include "attention/tile/partial_row.cuh"

namespace flash_ext::attention::mma {

// Config gives Arch, kFamily, kType, kDims, kInt4 and kTiles.
template <class Config>
struct DecodeShared {
  using Values = LaneShare<Config, Cached::kValues>;
  using Steps = std::conditional_t<Config::kInt4, CodedSteps<Config>, PagedSteps<Config>>;

  struct OfWarp {
    typename Steps::Storage steps;
    typename ExactSteps<Config>::Storage exact_steps;
    // Its results for eight queries. The padding spreads the queries over the banks.
    PartStats stats[8];
    float4 out[8][Values::kWidth / 4 + 1];
  };

  Segments segments;
  Segment ahead[2];  // the present segment and the next
  ExactKeys exact;   // of the present one, in an INT4 cache
  DecodeQueries<Config> queries;
  OfWarp warps[Config::kTiles.most_warps()];

  static constexpr int bytes(int warps) {
    return sizeof(DecodeShared) - (Config::kTiles.most_warps() - warps) * sizeof(OfWarp);
  }
};

template <class Config>
struct DecodeWarp {
  using Shared = DecodeShared<Config>;
  using Steps = typename Shared::Steps;
  using Arch = typename Config::Arch;
  static constexpr int kQueries = Config::kTiles.queries;
  static constexpr int kWidth = Shared::Values::kWidth;
  // Only Hopper starts a kernel early.
  static constexpr bool kPrefetches = Config::kFamily == Family::kSm90;

  const DecodeParams& params;
  Shared& shared;
  int worker, member;
  const int warp = uniform(threadIdx.x / 32);
  typename Shared::OfWarp& own = shared.warps[warp];

  Steps steps{params, own.steps};
  Place second_step;  // of the segment
  // Of this thread's checks on the segment: 0 if it is sound, and 1 + the column for a wrong page.
  int finding;
  OnlineSoftmax<kQueries / 8> softmax;
  Fragment<kWidth, kQueries> out;  // Row r of a thread is its r-th channel.

  // A segment's first loads start before the one before it is finished, so that memory never rests.
  FLASH_EXT_DEVICE void run() {
    find_first();
    start_loads(shared.ahead[0]);
    for (int slot = 0; shared.ahead[slot].exists(); slot ^= 1) {
      const Segment &segment = shared.ahead[slot], &next = shared.ahead[slot ^ 1];
      shared.queries.load(params, segment);
      if (threadIdx.x == 0) {
        Segment& found = shared.ahead[slot ^ 1];
        shared.segments.next(params, found);
        record(found);
      }
      if (Config::kInt4 && threadIdx.x == 64)
        shared.exact = ExactKeys::of(params, segment, shared.queries.kv_head);
      // Every warp waits for the queries, the next segment and the others' checks.
      const bool wrong = uniform(__syncthreads_or(finding));
      if (next.exists()) shared.queries.prefetch(params, next);
      attend(segment, wrong);
      start_loads(next);
      finish(segment);
    }
  }

  // The first warp waits for the kernel before this one, and then finds the segment. The others do not wait,
  // and bring their guess into L2. A list is no ground for a guess: it may not be written yet.
  FLASH_EXT_DEVICE void find_first() {
    if (warp == 0) wait_for_earlier_kernels();
    Segment segment;
    if (warp == 0 || (kPrefetches && params.list.entries == nullptr)) {
      Segments segments = find_segments(params, worker);
      segments.next(params, segment);
      if (threadIdx.x == 0) {
        shared.segments = segments;
        shared.ahead[0] = segment;
        if (params.workers.records_by_worker && keeps_records()) clear_record();
        record(segment);
      } else if (warp > 0 && segment.exists()) {
        shared.queries.prefetch(params, segment);
        // INT4 is bound by its arithmetic, and gains nothing.
        if constexpr (!Config::kInt4) prefetch_first_keys(params, segment, shared.queries.kv_head, worker);
      }
    }
    wait_for_earlier_kernels();
    let_next_kernel_start();
    if (threadIdx.x == 32) clear_unused_record();
    __syncthreads();  // Everyone waits for the segment.
  }

  // Tells the merge about an entry that starts here.
  FLASH_EXT_DEVICE void record(const Segment& segment) const {
    if (!segment.exists() || !segment.starts_entry || !keeps_records()) return;
    const Workers& workers = params.workers;
    const int lines = params.parts.most_queries;
    params.parts.records[workers.records_by_worker ? worker : segment.index] = {
        1 + segment.later_parts, workers.part_of(worker, true) * lines,
        (worker + 1) * lines,    lines,
        segment.sequence,        segment.origin,
        segment.queries.begin,   segment.queries.end - segment.queries.begin};
  }

  // No worker starts an unused entry of a list, so nothing else would write its record.
  FLASH_EXT_DEVICE void clear_unused_record() const {
    if (params.workers.records_by_worker || !keeps_records() || worker >= params.list.size) return;
    const BlockPlace& entry = params.list.entries[worker];
    if (entry.first_row >= entry.band.rows) clear_record();
  }

  FLASH_EXT_DEVICE void clear_record() const { params.parts.records[worker] = {0, 0, 0, 0, 0, 0, 0, 0}; }

  FLASH_EXT_DEVICE bool keeps_records() const { return params.parts.records != nullptr && member == 0; }

  FLASH_EXT_DEVICE int check(const Segment& segment) const {
    if (segment.wrong || !params.problem.has_sequence(segment.sequence)) return segment.wrong;
    if (params.wrong_sequences != nullptr) return params.wrong_sequences[segment.sequence];
    const Pages& pages = params.cache.pages;
    if (pages.table == nullptr) return 0;
    const int first = segment.first_slot;
    int found = 0;
    pages.for_each<2>(segment.sequence, {first + segment.keys.begin, first + segment.keys.end},
                      [&](int column, int page) { found = pages.has(page) ? found : 1 + column; });
    return found;
  }

  FLASH_EXT_DEVICE void report(const Segment& segment) const {
    const CacheIndices& cache = params.cache;
    if (cache.reporter.record == nullptr) return;
    if (!segment.wrong && finding != 0) cache.report_page(segment.sequence, finding - 1);
    if (segment.wrong && threadIdx.x == 0)
      cache.reporter.report(cache.slots_of(segment.sequence, segment.band.rows).wrong);
    __syncwarp();
  }

  // The checks come between, where their loads wait together with those of the first pages.
  FLASH_EXT_DEVICE void start_loads(const Segment& segment) {
    steps.clear();
    if (!segment.exists()) return;
    const Range range = shared.queries.keys_in(segment);
    const int key = steps.first_key(segment, range) + warp * Steps::kKeys;
    Place first_step{-1, 0};
    if (!range.empty() && key < range.end) {
      first_step = steps.locate(segment, key, range);
      second_step = steps.locate(segment, key + steps.round(), range);
    }
    finding = check(segment);
    if (!__all_sync(kWholeWarp, params.cache.pages.has(first_step.page))) return;
    steps.load_keys(first_step, shared.queries.kv_head, true);
    steps.load_values(first_step, shared.queries.kv_head, true);
  }

  FLASH_EXT_DEVICE void attend(const Segment& segment, bool wrong) {
    const Range range = shared.queries.keys_in(segment);
    softmax.clear();
    out.clear();
    if (__builtin_expect(wrong, false)) {
      report(segment);
      for (float& sum : softmax.sum) sum = NAN;  // It spreads to every result of the sequence.
      return;
    }
    const int key = steps.first_key(segment, range) + warp * Steps::kKeys;
    if constexpr (Config::kInt4) {
      const Range coded = range & Range{shared.exact.first_end, shared.exact.recent_begin};
      if (!coded.empty()) stream(steps, second_step, segment, key, coded);
      attend_to_exact(segment, range);
    } else {
      stream(steps, second_step, segment, key, range);
    }
  }

  // The last warps take the first tokens, and the first warps the latest, so that these load together.
  FLASH_EXT_DEVICE void attend_to_exact(const Segment& segment, Range range) {
    const ExactKeys& exact = shared.exact;
    const int head = shared.queries.kv_head;
#pragma unroll 1
    for (int latest = 0; latest < 2; ++latest) {
      ExactSteps<Config> halves{params, own.exact_steps, exact, head};
      const Range part = range & (latest ? Range{exact.recent_begin, range.end} : Range{0, exact.first_end});
      const int key = part.begin + (latest ? warp : warps_of_cta() - 1 - warp) * halves.kKeys;
      if (key >= part.end) continue;
      const auto where = halves.locate(segment, key, part);
      halves.load_keys(where, head, true);
      halves.load_values(where, head, true);
      stream(halves, halves.locate(segment, key + halves.round(), part), segment, key, part);
    }
  }

  // This warp's steps from `key` on. The first is being loaded, and `next` is where the second lies.
  template <class Source, class Where>
  FLASH_EXT_DEVICE void stream(Source& source, Where next, const Segment& segment, int key, Range range) {
    const int head = shared.queries.kv_head, round = source.round();
    for (; key < range.end; key += round) {
      const bool more = key + round < range.end;
      const Range used{range.begin - key, range.end - key};
      source.keys.arrive(used);
      const Where where = next;
      next = source.locate(segment, key + 2 * round, range);
      auto scores = score<Source::kKeys>(source.keys);
      source.load_keys(where, head, more);

      apply_options<Tier::kGeneral>(scores, DecodeTile<Config>{params.options, shared.queries, key, range},
                                    NoBias{});
      rescale(softmax.update(scores, params.scale.base2));
      source.values.arrive(used);
      accumulate(scores, source.values);
      source.load_values(where, head, more);
    }
  }

  template <int kKeys, class Keys>
  FLASH_EXT_DEVICE DecodeScores<kQueries, kKeys> score(const Keys& keys) {
    DecodeScores<kQueries, kKeys> scores;
    scores.clear();
#pragma unroll
    for (int block = 0; block < DecodeQueries<Config>::Keys::kWidth / 16; ++block) {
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
  FLASH_EXT_DEVICE void rescale(const Correction<kQueries / 8>& factors) {
    if (!factors.needed) return;
    float of_col[kQueries / 4];
#pragma unroll
    for (int c = 0; c < kQueries / 4; ++c) {
      of_col[c] =
          __shfl_sync(kWholeWarp, factors.of_row[c / 2], FragmentCoords::of_warp(0, 0).col(c % 2) * 4);
    }
    out.for_each([&](float& x, int, int c) { x *= of_col[c]; });
  }

  template <int kKeys, class Values>
  FLASH_EXT_DEVICE void accumulate(const DecodeScores<kQueries, kKeys>& scores, const Values& values) {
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
  FLASH_EXT_DEVICE void finish(const Segment& segment) {
    const FragmentCoords coords = FragmentCoords::of_warp(0, 0);
    const int rows = shared.queries.real_rows(params.problem, segment);
#pragma unroll
    for (int eight = 0; eight < kQueries / 8; ++eight) {
      if (8 * eight >= rows) break;
      const PartStats stats{softmax.max[eight], sum_across_row(softmax.sum[eight])};
      if (coords.first_col == 0) own.stats[coords.first_row] = stats;
#pragma unroll
      for (int r = 0; r < out.kRows; r += 4) {
#pragma unroll
        for (int c = 2 * eight; c < 2 * eight + 2; ++c) {
          own.out[coords.col(c % 2)][Shared::Values::channel(r) / 4] = {out(r, c), out(r + 1, c),
                                                                        out(r + 2, c), out(r + 3, c)};
        }
      }
      __syncthreads();  // Everyone waits for every warp's results,
      store(segment, 8 * eight, min(rows - 8 * eight, 8));
      __syncthreads();  // and then for their readers, who also read the segment.
    }
  }

  FLASH_EXT_DEVICE void store(const Segment& segment, int first_row, int rows) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * (kWidth / 4); item += blockDim.x) {
      const int row = item / (kWidth / 4), four = item % (kWidth / 4);
      const auto& query = shared.queries.rows[first_row + row];
      const RowPlace at{query.head, query.query, 4 * four};
      if (at.channel >= params.problem.dims.v) continue;
      PartialRow total;
#pragma unroll 1
      for (int first = 0; first < warps_of_cta(); first += DecodeTiles::kWarps) {
        const auto* const warps = shared.warps + first;
        total.join<DecodeTiles::kWarps>(
            DecodeTiles::kWarps, [&](int i) { return warps[i].stats[row]; },
            [&](int i) { return warps[i].out[row][four]; }, params.scale.base2);
      }
      if (segment.is_whole()) {
        total.store_results<Config::kType, false>(params, segment.sequence, segment.origin,
                                                  {at.head, segment.queries.begin + at.query, at.channel});
      } else {
        const int line = params.workers.part_of(worker, segment.starts_entry) * params.parts.most_queries;
        total.store_part(params, {at.head, line + at.query, at.channel});
      }
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(32 * Config::kTiles.most_warps(), 1)
    decode_kernel(const __grid_constant__ DecodeParams params) {
  auto& shared = shared_memory<Config, DecodeShared<Config>>();
  const int query_tiles = params.workers.query_tiles, ctas_per_worker = params.problem.heads_kv * query_tiles;
  const int worker = blockIdx.x / ctas_per_worker, member = blockIdx.x % ctas_per_worker;
  if (threadIdx.x < 32) shared.queries.find(params.problem, member / query_tiles, member % query_tiles);
  __syncthreads();  // Everyone waits for the rows.
  DecodeWarp<Config>{params, shared, worker, member}.run();
}

}  // namespace flash_ext::attention::mma
