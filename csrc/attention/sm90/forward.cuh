// Attention forward on Hopper.
//
// A persistent CTA takes one block of queries after another. Its producer streams K and V tiles, last keys
// first. Each consumer owns 64 of the rows and runs one step for each tile:
//
//     start S = Q K^T for this tile and O += P V for the one before;  then softmax(S)
//
// The steps run on across blocks: a block's first product goes out with the last one of the block before,
// so the tensor cores do not drain in between. Such a run of blocks is a chain. A very long row ends a
// chain after each of its legs (tile/long_rows.cuh).
//
// The general tier has a far longer softmax. It does one thing after another, and its consumers cover for
// each other.
//
// A wide head takes two CTAs, each with a slice of the channels. They add up their parts of S (exchange.cuh),
// and then each has all that it needs for its part of O.
//
// In 8 bits the steps are the same, on other types of operands (eight_bit_operands.cuh).
#pragma once

#include "attention/sm90/cache_loader.cuh"
#include "attention/sm90/forward_producer.cuh"
#include "attention/sm90/turns.cuh"
#include "attention/tile/cache_prefetch.cuh"
#include "attention/tile/dropout.cuh"
#include "attention/tile/forward_results.cuh"
#include "attention/tile/logits.cuh"
#include "attention/tile/long_rows.cuh"

namespace flash_ext::attention::sm90 {

// Where a consumer's run of steps has ended.
struct Finished {
  int block;
  int skipped_after;
  bool only_a_leg;  // of a long row, whose task goes on
  bool took_next;   // `task` is already the next one
};

template <class Config>
struct ForwardConsumer {
  static constexpr DType kType = Config::kType;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;
  static constexpr bool kFlexible = Config::kFlexible;
  static constexpr bool kQueriesInRegisters = Config::kTiles.rows_in_registers;
  static constexpr bool kSliced = Config::kTiles.slices > 1;
  // The columns of Q in registers. A slice waits for shared memory too, but has room for only some.
  static constexpr int kHeldColumns = kQueriesInRegisters ? Config::kDims.qk : kSliced && kPlain ? 64 : 0;
  static constexpr bool kEightBits = Config::kTiles.eight_bits;
  static constexpr bool kHasLegs = !kEightBits;  // In 8 bits the tensor cores keep no running sums.
  static constexpr bool kReadsBlocks = Config::kTiles.consumers < 3;  // See has_low_blocks.
  using Shared = ForwardShared<Config>;
  using Operands = ForwardOperands<Config>;
  using Scores = typename Operands::Scores;
  using Softmax = typename Operands::Softmax;
  using Legs = EarlierLegs<16, Config::kDims.v>;

  const ForwardArgs& args;
  Shared& shared;
  const int consumer;
  // In 8 bits the products are too short for turns to pay.
  const Turns<Config::kTiles.consumers> turns{consumer, args.schedule.takes_turns && !kEightBits};
  RingReader<Config::kTiles.row_stages> q_reader;
  RingReader<Config::kTiles.qk_stages> k_reader;
  RingReader<Shared::kVStages> v_reader;
  const int mailbox = kSliced ? consumer_warp() : 0;
  Exchange exchange;

  ForwardTask task;  // `tiles` and `position` count down
  RegisterOperand<kType, max_of(kHeldColumns, 16)> queries;
  typename Operands::Weights weights;  // P of the tile before
  typename Operands::Output out;
  Softmax softmax;
  Legs legs{};

  FLASH_EXT_DEVICE void run() {
    typename Legs::Storage storage;
    take_task();
    while (task.tiles >= 0) {
      skip_steps(task.skipped_before);
      task.skipped_before = 0;
      if (kPlain && task.tiles == 0) {  // The block has no rows for this consumer.
        release_unused_queries();
        take_task();
        continue;
      }
      Finished finished;
      if constexpr (kPlain) {
        finished = run_chain();
      } else {
        finished = run_leg();
      }
      if constexpr (kHasLegs)
        legs.end_leg(storage, out, softmax, args.params.scale.base2, !finished.only_a_leg);
      if (finished.only_a_leg) continue;
      store(softmax, finished.block);
      skip_steps(finished.skipped_after);
      if (!finished.took_next) take_task();
    }
    shared.staging.drain();
    exchange.close(shared.mail[mailbox]);
  }

  // The plain tier's tasks, for as long as each one's first tile follows the last of the one before. It
  // leaves the last one's results to be stored.
  FLASH_EXT_DEVICE Finished run_chain() {
    Finished finished;
    fill_step();
    while (true) {
      while (is_within_leg()) inner_step();
      // The next task may not come until the tiles to skip have been handed back.
      const bool may_cross = task.tiles == 0 && task.skipped_after == 0 && !legs.exist();
      finished = {task.block, task.skipped_after, task.tiles > 0, may_cross};
      if (!may_cross) break;
      take_task();
      if (task.tiles < 0 || task.skipped_before > 0) break;
      crossing_step(finished.block);
    }
    start_output();
    finish_output();
    return finished;
  }

  // The general tier's task, or one leg of it.
  FLASH_EXT_DEVICE Finished run_leg() {
    out.clear();
    softmax.clear();
    for (bool more = task.tiles > 0; more; more = is_within_leg()) whole_step();
    if (task.tiles == 0) release_unused_queries();
    return {task.block, task.skipped_after, task.tiles > 0, false};
  }

  FLASH_EXT_DEVICE bool is_within_leg() const {
    return (kHasLegs ? task.tiles % unsigned{kLegTiles} : task.tiles) != 0;
  }

  FLASH_EXT_DEVICE void whole_step() {
    Scores scores;
    KeptWeights<16, kCols> kept;
    BiasReadEarly<kCols, Config::kTiles.consumers == 2> bias;
    const bool drops = args.params.options.dropout.seed != nullptr;
    start_scores(scores);
    const ScoreTile<true> tile = own();
    bias.read(tile);
    if (drops) kept.draw(tile);
    wait_for<0>(scores);
    turns.pass();
    add_other_slice(scores);
    apply_options<Config::kTier>(scores, tile, bias);
    finish_keys();
    const auto correction = softmax.update(scores, args.params.scale.base2);
    round_weights(scores);
    // Or the scores would be kept for these sums.
    for (float& sum : softmax.sum) cute::warpgroup_fence_operand(sum);
    if (correction.needed) correction.apply(out);
    if (drops) kept.apply(weights);
    start_output();
    finish_output();
    --task.tiles, task.position -= kCols;
  }

  // The first tile of a task or a leg, when no product is pending.
  FLASH_EXT_DEVICE void fill_step() {
    Scores scores;
    start_scores(scores);
    turns.pass();
    finish_scores<0>(scores, !legs.exist());
    softmax.start(scores, args.params.scale.base2);
    finish_query_codes();
    round_weights(scores);
    out.clear();
  }

  FLASH_EXT_DEVICE void inner_step() {
    Scores scores;
    start_scores(scores);
    start_output();
    turns.pass();
    finish_scores<1>(scores, false);
    const auto correction = softmax.update(scores, args.params.scale.base2);
    finish_query_codes();
    finish_output();
    round_weights(scores);
    if (__builtin_expect(correction.needed, false)) correction.apply(out);
  }

  // A task's first tile, under the last product of the task before.
  FLASH_EXT_DEVICE void crossing_step(int finished) {
    Scores scores;
    start_scores(scores);
    start_output();
    turns.pass();
    finish_scores<1>(scores, true);
    auto finished_softmax = softmax;
    softmax.start(scores, args.params.scale.base2);
    finish_query_codes();
    finish_output();
    round_weights(scores);
    pin(weights);
    store(finished_softmax, finished);
    out.clear();
  }

  // Keeps the rings and the turns moving for the consumers that do need these tiles.
  FLASH_EXT_DEVICE void skip_steps(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      turns.wait();
      turns.pass();
      k_reader.wait(shared.k_ring);
      finish_keys();
      v_reader.wait(shared.ring_of_values());
      v_reader.release(shared.ring_of_values());
    }
  }

  // Keys that hold the values too are handed back as those.
  FLASH_EXT_DEVICE void finish_keys() {
    Shared::kValuesInKeys ? k_reader.advance() : k_reader.release(shared.k_ring);
  }

  // The way between two SMs is narrow, so a warp of padding sends nothing.
  FLASH_EXT_DEVICE void add_other_slice(Scores& scores) {
    if (mailbox % 4 * 16 >= task.real_rows) return;
    exchange.send(scores, shared.mail[mailbox]);
    exchange.add_received(scores, shared.mail[mailbox]);
  }

  FLASH_EXT_DEVICE void take_task() {
    q_reader.wait(shared.q_ring[consumer]);
    task = shared.tasks[consumer][q_reader.stage];
    if constexpr (kHeldColumns > 0) {
      auto& tile = shared.q[consumer][q_reader.stage];
      tile.read(queries, tile.own_piece(row_of_warp()));
    }
  }

  // If no product has run since the task's read, the producer could overwrite it before that read is done.
  FLASH_EXT_DEVICE void release_unused_queries() {
    finish_shared_accesses();
    q_reader.release(shared.q_ring[consumer]);
  }

  FLASH_EXT_DEVICE void start_scores(Scores& scores) {
    k_reader.wait(shared.k_ring);
    turns.wait();
    if constexpr (kQueriesInRegisters) {
      start_product(scores, queries, shared.k[k_reader.stage]);
    } else if constexpr (kHeldColumns > 0) {
      start_product(scores, queries, shared.q[consumer][q_reader.stage], shared.k[k_reader.stage]);
    } else {
      start_product(scores, shared.q[consumer][q_reader.stage], shared.k[k_reader.stage]);
    }
  }

  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish_scores(Scores& scores, bool first) {
    wait_for<kNewerProducts>(scores);
    add_other_slice(scores);
    if constexpr (Config::kCaps) cap_scores(scores, args.params.options.cap_factor);
    if (!task.clear.holds({task.position, task.position + kCols})) apply_masks(scores, own());
    pin(scores);  // Or ptxas moves some aside in every step, to make room for the masks.
    task.position -= kCols;
    finish_keys();
    --task.tiles;
    if (!kEightBits && (kQueriesInRegisters ? first : task.tiles == 0))
      q_reader.release(shared.q_ring[consumer]);
  }

  // No product reads their scales. This branch also keeps ptxas from waiting for P V before the exponentials.
  FLASH_EXT_DEVICE void finish_query_codes() {
    if (kEightBits && task.tiles == 0) release_unused_queries();
  }

  FLASH_EXT_DEVICE void round_weights(Scores& scores) {
    if constexpr (kEightBits) {
      softmax.round(scores, weights);
    } else {
      weights.pack(scores);
    }
  }

  FLASH_EXT_DEVICE void start_output() {
    if (!Shared::kValuesInKeys) v_reader.wait(shared.v_ring);  // Else they came with the keys.
    start_accumulation(out, weights, shared.values(v_reader.stage));
  }

  FLASH_EXT_DEVICE void finish_output() {
    wait_for<0>(out);
    v_reader.release(shared.ring_of_values());
  }

  FLASH_EXT_DEVICE ScoreTile<true> own() const {
    const Block& block = shared.blocks[task.block];
    const Pairing pairing = args.schedule.pairing<kFlexible>(block);
    const Range rows = rows_of(block, pairing, consumer);
    const bool has_mask = args.schedule.mask.data != nullptr;
    const Range clear = has_mask ? block.seen_by_all(pairing.queries_of(rows)) : task.clear;
    Tile tile = has_mask ? shared.tiles[k_reader.stage] : Tile{task.position, false};
    if (!kReadsBlocks) tile.masked &= Tile::kByEntries;
    return {
        tile,   args.params.options, args.schedule.mask, block, block.head, rows.begin + row_of_warp(), clear,
        pairing};
  }

  FLASH_EXT_DEVICE void store(Softmax& rows, int slot) {
    const Block& block = shared.blocks[slot];
    const Pairing pairing = args.schedule.pairing<kFlexible>(block);
    const auto write = [&](const auto& values, const HalfTensor& tensor, const Destination& to) {
      // TMA would write rows of padding over the next heads' results.
      if (__builtin_expect(kFlexible && shared.kStages && args.pads_heads, false))
        return DirectStore<kType>{}(values, tensor, to);
      shared.template store_to<kType>(args.out, args.queries.template as<kFlexible>())(values, tensor, to);
    };
    const int warp_row = rows_of(block, pairing, consumer).begin + row_of_warp();
    if constexpr (kEightBits) rows.restore(out, shared.left_out[slot][consumer]);
    store_forward_results<kType, kFlexible>(out, rows, args.params, block, pairing, warp_row,
                                            own_slice<Config::kTiles.slices>(), write);
  }
};

template <class Config>
using ForwardRoles =
    Roles<Config::kTiles.consumers, ForwardProducer<Config>, ForwardConsumer<Config>, Config::kFlexible,
          std::conditional_t<Config::kFlexible, CacheLoaders<Config>, void>>;

template <class Config>
__global__ void __launch_bounds__(ForwardRoles<Config>::kThreads, Config::kTiles.ctas_per_sm())
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  if (!Config::kTiles.eight_bits && threadIdx.x == 32) {
    for (const CUtensorMap* map : {&args.q, &args.k, &args.v}) cute::prefetch_tma_descriptor(map);
  }
  if (Config::kFlexible && args.prefetches_keys && threadIdx.x >= kWarpgroupThreads) {
    constexpr int kThreads = Config::kTiles.consumers * kWarpgroupThreads;
    prefetch_last_keys(args.params, threadIdx.x - kWarpgroupThreads, kThreads);
  }
  ForwardRoles<Config>::template run<ForwardShared<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
