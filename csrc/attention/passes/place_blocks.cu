// Plans a launch whose sequences' lengths are on the device. One CTA gives each sequence to the kernel that
// suits it, decides on the splits, cuts the rest into blocks, and sorts those, roughly, from the longest to
// the shortest. The order among equals varies, which changes no result. Any further CTAs check a cache's
// pages.
#include "attention/passes/packed_offsets.cuh"
#include "attention/passes/passes.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLeastThreads = 128, kMostThreads = 1024;
constexpr int kClasses = 33;  // of length: its leading zeros
constexpr int kMostCheckingCtas = 128;

struct Sequence {
  BlockPlace place;  // of its first block
  bool has_tokens;
  bool wrong_offset;
  WrongIndex wrong_slots;
};

// The whole CTA makes every call, and its threads take adjacent sequences.
class Sequences {
 public:
  FLASH_EXT_DEVICE Sequences(const Params& params, const CacheIndices& cache, bool rows_are_queries)
      : params_(params),
        cache_(cache),
        rows_are_queries_(rows_are_queries),
        queries_{params.options.packing.query_offsets, params.problem.sequences, params.problem.seqlen_q()},
        keys_{params.options.packing.key_offsets, params.problem.sequences, params.problem.seqlen_k()},
        first_(find(threadIdx.x - 1, queries_, keys_)) {}

  // Whole warps visit, and past the last sequence there are no rows. Most batches are one round, which is
  // kept.
  template <class Visit>
  FLASH_EXT_DEVICE void for_each(Visit visit) const {
    PackedOffsets queries = queries_, keys = keys_;
    Sequence own = first_;
    for (int first = -1;;) {
      visit(own);
      if ((first += blockDim.x) > params_.problem.sequences) return;
      own = find(first + threadIdx.x, queries, keys);
    }
  }

  FLASH_EXT_DEVICE void report_wrong_offset() const {
    const IndexReporter& reporter = params_.options.packing.reporter;
    queries_.report_first_wrong(IndexKind::kQueryOffset, reporter);
    if (keys_.offsets != nullptr) keys_.report_first_wrong(IndexKind::kKeyOffset, reporter);
  }

 private:
  FLASH_EXT_DEVICE Sequence find(int sequence, PackedOffsets& query_offsets,
                                 PackedOffsets& key_offsets) const {
    const Problem& problem = params_.problem;
    const bool real = problem.has_sequence(sequence);
    const SequenceTokens queries = problem.packed ? query_offsets.find(sequence)
                                                  : SequenceTokens{{0, real ? problem.seqlen_q() : 0}, false};
    const int rows = queries.range.end - queries.range.begin;

    SequenceTokens keys{{0, 0}, false};
    WrongIndex wrong_slots{IndexKind::kNone, {}, 0, 0, 0};
    if (problem.source == KeySource::kTensors) {
      keys = key_offsets.find(sequence);
    } else if (real && !queries.wrong) {
      const CacheIndices::Slots slots = cache_.slots_of(sequence, rows);
      keys.range = slots.held, wrong_slots = slots.wrong;
    }

    const Band band = params_.options.window.band(rows, keys.range.end - keys.range.begin);
    const int query_origin = problem.packed ? queries.range.begin : sequence;
    BlockPlace place = rows_are_queries_
                           ? BlockPlace{band, sequence, 0, query_origin, keys.range.begin}
                           : BlockPlace{band.transposed(), sequence, 0, keys.range.begin, query_origin};
    if (!real) place.band.cols = 0;
    if (queries.wrong || keys.wrong || wrong_slots.exists()) place.band = Band::wrong(place.band.rows);
    return {place, rows > 0 || !keys.range.empty(), queries.wrong || keys.wrong, wrong_slots};
  }

  const Params& params_;
  const CacheIndices& cache_;
  bool rows_are_queries_;
  PackedOffsets queries_, keys_;  // after the first round
  Sequence first_;
};

template <class T>
FLASH_EXT_DEVICE T of_lane(T value, int lane) {
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(int); ++i) {
    int& word = reinterpret_cast<int*>(&value)[i];
    word = __shfl_sync(kWholeWarp, word, lane);
  }
  return value;
}

struct Planner {
  const Schedule& schedule;
  const Placement& placement;
  const Sequences sequences;
  const bool writes_lists = true;
  float share = SplitRule::kNoSplits;

  FLASH_EXT_DEVICE void run() {
    if (threadIdx.x == 0 && schedule.ticket_counter != nullptr) *schedule.ticket_counter = 0;
    if (!report_and_list()) {
      if (threadIdx.x == 0 && placement.records_used != nullptr) *placement.records_used = 0;
      return;
    }
    if (placement.records_used != nullptr && placement.rule.fixed == 0) choose_share();
    if (schedule.places != nullptr) place_blocks();
  }

  // Returns whether the tile kernel runs, and so needs its table.
  FLASH_EXT_DEVICE bool report_and_list() const {
    const ShortList& shorts = placement.shorts;
    bool met_wrong_offset = false, any_left = false;
    sequences.for_each([&](const Sequence& each) {
      met_wrong_offset |= each.wrong_offset;
      if (each.wrong_slots.exists()) placement.cache.reporter.report(each.wrong_slots);
      if (placement.decoded.entries != nullptr && each.place.sequence <= schedule.sequences) list(each.place);
      if (shorts.entries != nullptr) any_left |= !list_if_short(each);
    });
    if (__syncthreads_or(met_wrong_offset) && threadIdx.x == 0) sequences.report_wrong_offset();
    if (shorts.entries == nullptr) return true;
    any_left = __syncthreads_or(any_left);
    if (threadIdx.x == 0 && writes_lists) *shorts.any_left = any_left;
    return any_left;
  }

  // Returns whether that leaves the tile kernels nothing to do for the sequence, in either pass.
  FLASH_EXT_DEVICE bool list_if_short(Sequence each) const {
    BlockPlace& place = each.place;
    const bool is_short = schedule.is_short(place.band);
    if (!is_short) place.band.rows = 0;
    if (writes_lists && place.sequence >= 0 && place.sequence < schedule.sequences)
      placement.shorts.entries[place.sequence] = place;
    return is_short || !each.has_tokens;
  }

  // An entry that has no rows is unused.
  FLASH_EXT_DEVICE void list(BlockPlace place) const {
    const DecodeList& list = placement.decoded;
    const int end = list.first_entry(place.sequence + 1, place.row_origin + place.band.rows);
    if (!list.takes(place.band.rows)) place.band.rows = 0;
    for (int entry = list.first_entry(place.sequence, place.row_origin); entry < end; ++entry) {
      list.entries[entry] = place;
      place.first_row += list.run_queries;
    }
  }

  FLASH_EXT_DEVICE bool is_tiled(const Band& band) const {
    return band.rows > 0 && !placement.decoded.takes(band.rows) && !schedule.is_short(band);
  }

  // The sums are made in a fixed order, so the same lengths always give the same splits.
  FLASH_EXT_DEVICE void choose_share() {
    BlockWork own{};
    sequences.for_each([&](const Sequence& each) {
      if (is_tiled(each.place.band)) own.add(placement.rule.work_of(each.place.band));
    });
    TeamReducer reducer;
    const auto sums =
        reducer.reduce<Sum>(Floats<5>{own.blocks, own.queries, own.steps, own.steps_if_even, own.tiles_read});
    const float longest = reducer.reduce<Max>(Floats<1>{own.longest})[0];
    if (longest > 0)
      share = placement.rule.best_share({sums[0], sums[1], sums[2], sums[3], sums[4], longest});
  }

  // A sequence's slots, each a split of a block.
  struct Slots {
    int blocks, splits, length_class;
  };

  FLASH_EXT_DEVICE Slots slots_of(const Band& band) const {
    if (!is_tiled(band)) return {0, 1, 0};
    const int splits = placement.records_used != nullptr ? placement.rule.splits_of(band, share) : 1;
    return {ceil_div(band.rows, schedule.block_rows), splits, __clz(band.cols >> (31 - __clz(splits)))};
  }

  // Writes every `stride`-th of a sequence's slots, from `first` on. `place` has its first line and record.
  FLASH_EXT_DEVICE void write(const BlockPlace& place, int blocks, int first_slot, int first,
                              int stride) const {
    const bool last_first = place.band.last_row_is_longest();
    const unsigned splits = place.split.count;
#pragma unroll 1
    for (int index = first; index < blocks * splits; index += stride) {
      const int block = index / splits, split = index % splits;
      BlockPlace own = place;
      own.first_row = (last_first ? blocks - 1 - block : block) * schedule.block_rows;
      own.split = {split, place.split.count, place.split.first_line + own.first_row * place.split.count,
                   place.split.record + block};
      schedule.places[first_slot + index] = own;
    }
  }

  // A counting sort by class.
  FLASH_EXT_DEVICE void place_blocks() const {
    __shared__ int next_slot[kClasses + 1], next_line, next_record;
    if (threadIdx.x <= kClasses) next_slot[threadIdx.x] = 0;
    if (threadIdx.x == 0) next_line = next_record = 0;
    __syncthreads();  // Counting waits for the zeros,
    sequences.for_each([&](const Sequence& each) {
      const Slots slots = slots_of(each.place.band);
      if (slots.blocks > 0) atomicAdd(&next_slot[slots.length_class + 1], slots.blocks * slots.splits);
    });
    __syncthreads();  // the first warp for every count,
    if (threadIdx.x < 32) sum_counts(next_slot + 1);
    __syncthreads();  // and placing for the first slot of each class.

    sequences.for_each([&](const Sequence& each) {
      constexpr int kMostSlotsOfALane = 4;
      BlockPlace place = each.place;
      const auto [blocks, splits, length_class] = slots_of(place.band);
      const int count = blocks * splits,
                first_slot = count > 0 ? atomicAdd(&next_slot[length_class], count) : 0;
      if (splits > 1)
        place.split = {0, splits, atomicAdd(&next_line, place.band.rows * splits),
                       atomicAdd(&next_record, blocks)};
      if (count <= kMostSlotsOfALane) write(place, blocks, first_slot, 0, 1);
      for (unsigned lanes = __ballot_sync(kWholeWarp, count > kMostSlotsOfALane); lanes != 0;
           lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        write(of_lane(place, lane), of_lane(blocks, lane), of_lane(first_slot, lane), threadIdx.x % 32, 32);
      }
    });

    const int used = next_slot[kClasses];
    for (int slot = used + threadIdx.x; slot < schedule.slots; slot += blockDim.x) {
      const bool in_used_run = slot < round_up(used, schedule.order.blocks);
      schedule.places[slot] = {{}, in_used_run ? BlockPlace::kUnused : BlockPlace::kPastTheEnd};
    }
    __syncthreads();  // The first thread waits for every record.
    if (threadIdx.x == 0 && placement.records_used != nullptr) *placement.records_used = next_record;
  }

  // By one warp: each class's count becomes the sum up to it.
  static FLASH_EXT_DEVICE void sum_counts(int* counts) {
    static_assert(kClasses == 33);
    int sum = counts[threadIdx.x];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, sum, distance);
      if (threadIdx.x >= distance) sum += earlier;
    }
    counts[threadIdx.x] = sum;
    if (threadIdx.x == 31) counts[32] += sum;
  }
};

// By the whole CTA. A sequence whose offsets are wrong is refused by the planner.
FLASH_EXT_DEVICE void check_pages(const Params& params, const Placement& placement, int sequence) {
  const CacheIndices& cache = placement.cache;
  int queries = params.problem.seqlen_q();
  if (const int* const offsets = params.options.packing.query_offsets) {
    const Range tokens{offsets[sequence], offsets[sequence + 1]};
    queries = Range{0, queries}.holds(tokens) && !tokens.empty() ? tokens.end - tokens.begin : 0;
  }
  bool wrong = false;
  const Range used = cache.slots_in_use(sequence, queries, params.options.window.left);
  cache.pages.for_each<4>(sequence, used, [&](int column, int page) {
    if (cache.pages.has(page)) return;
    if (!wrong) cache.report_page(sequence, column);
    wrong = true;
  });
  wrong = __syncthreads_or(wrong);
  if (threadIdx.x == 0) placement.verdicts[sequence] = wrong;
}

__global__ void __launch_bounds__(kMostThreads)
    place_blocks_kernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule,
                        const __grid_constant__ Placement placement) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (blockIdx.x == 0)
    return Planner{schedule, placement, {params, placement.cache, schedule.rows_are_queries}}.run();
  for (int sequence = blockIdx.x - 1; sequence < params.problem.sequences; sequence += gridDim.x - 1)
    check_pages(params, placement, sequence);
}

// A CTA for each schedule. The first has queries for its rows, as the list of short sequences has.
__global__ void __launch_bounds__(kMostThreads)
    place_backward_blocks_kernel(const __grid_constant__ Params params,
                                 const __grid_constant__ Schedules schedules,
                                 const __grid_constant__ Placement placement) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Schedule& schedule = schedules.each[blockIdx.x];
  Planner{schedule, placement, {params, placement.cache, schedule.rows_are_queries}, blockIdx.x == 0}.run();
}

// A thread for each sequence, or for whatever else there is more of.
dim3 threads_for(const Problem& problem, int other_work = 0) {
  return dim3(clamped(round_up(max_of(problem.sequences + 2, other_work), 32), kLeastThreads, kMostThreads));
}

}  // namespace

Status place_blocks(const Params& params, const Schedules& schedules, const ShortList& shorts,
                    cudaStream_t stream) {
  Placement placement{};
  placement.shorts = shorts;
  return launch<place_backward_blocks_kernel>({dim3(schedules.count), threads_for(params.problem)}, stream,
                                              params, schedules, placement);
}

Status place_blocks(const Params& params, const Schedule& schedule, const Placement& placement,
                    cudaStream_t stream) {
  const int checking =
      placement.verdicts != nullptr ? min_of(params.problem.sequences, kMostCheckingCtas) : 0;
  const dim3 threads = threads_for(params.problem, checking > 0 ? placement.cache.pages.columns / 4 : 0);
  return launch<place_blocks_kernel>({dim3(1 + checking), threads}, stream, params, schedule, placement);
}

}  // namespace flash_ext::attention
