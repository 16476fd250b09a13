// Attention forward on Hopper.
//
// A persistent CTA takes one block of queries after another. Its producer streams K and V tiles, last keys
// first. Each consumer owns 64 of the queries and runs one step for each tile:
//
//     start S = Q K^T for this tile and O += P V for the one before;  then softmax(S)
//
// The steps run on across blocks: a block's first product goes out with the last one of the block before,
// so the tensor cores do not drain in between.
//
// The general tier has a far longer softmax. It does one thing after another, and its consumers cover for
// each other.
#pragma once

#include "attention/model/params.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/staged_store.cuh"
#include "attention/sm90/turns.cuh"
#include "attention/tile/dropout.cuh"
#include "attention/tile/logits.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::sm90 {

struct ForwardArgs {
  CUtensorMap q, k, v, out;
  RowAxis queries, keys;
  ForwardParams params;
  Schedule schedule;
};

// A consumer's share of a block. The producer hands it over together with the queries.
struct alignas(16) ForwardTask {
  int block;           // in the ring of blocks
  int tiles;           // to compute; negative says that the work is over
  int skipped_before;  // tiles that only other consumers' queries see
  int skipped_after;
  Range clear;   // positions known to need no mask
  int position;  // of the first tile to compute
};

// Config gives kType, kDims, kTier and kTiles.
template <class Config>
struct ForwardLoads {
  static constexpr Tiles kTiles = Config::kTiles;
  using QTile = SharedTile<Config::kType, kWarpgroupRows, Config::kDims.qk>;
  using KTile = SharedTile<Config::kType, kTiles.cols, Config::kDims.qk>;
  using VTile = SharedTile<Config::kType, kTiles.cols, Config::kDims.v>;

  QTile q[kTiles.consumers][kTiles.row_stages];
  KTile k[kTiles.qk_stages];
  VTile v[kTiles.v_stages];
  Tile tiles[kTiles.qk_stages];  // where each stage of K lies
  BlockRing<kTiles.row_stages> blocks;
  ForwardTask tasks[kTiles.consumers][kTiles.row_stages];
  RingBarriers<kTiles.row_stages> q_ring[kTiles.consumers];
  RingBarriers<kTiles.qk_stages> k_ring;
  RingBarriers<kTiles.v_stages> v_ring;

  FLASH_EXT_DEVICE void init_barriers() {
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(4 * kTiles.consumers);
    v_ring.init(4 * kTiles.consumers);
  }
};

template <class Config>
using ForwardShared =
    WithStaging<ForwardLoads<Config>, Staging<Config::kType, Config::kDims.v, Config::kTiles.consumers>>;

template <class Config>
struct ForwardProducer {
  using Shared = ForwardShared<Config>;
  static constexpr int kConsumers = Config::kTiles.consumers;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;

  const ForwardArgs& args;
  Shared& shared;
  RingWriter<Config::kTiles.row_stages> q_writer;
  RingWriter<Config::kTiles.qk_stages> k_writer;
  RingWriter<Config::kTiles.v_stages> v_writer;

  TileAddress behind;  // V runs one tile behind K, across blocks too, as the consumers free them
  bool owes_values = false;

  FLASH_EXT_DEVICE void run() {
    for_each_block<Config>(args.schedule, shared.blocks, [&](Block& block, int slot) {
      // In the plain tier, queries that see nothing get their zeros from a tile past the last key.
      if (kPlain && block.span.count == 0) block.span = {block.band.cols, 1}, block.gaps = {};
      if constexpr (Config::kTiles.row_stages == 1) prefetch_queries(block);
      int position = block.span.last(kCols);
      stream(block, position);
      hand_over(block, slot);
      for (position -= kCols; position >= block.span.origin; position -= kCols) stream(block, position);
      return true;
    });
    if (owes_values) load_values(behind);
    dismiss_consumers();
  }

  FLASH_EXT_DEVICE void stream(const Block& block, int position) {
    const bool has_tile = kPlain || position >= block.span.origin;
    TileAddress keys{};
    if (has_tile) {
      const Tile tile = block.gaps.tile_at<kCols>(position);
      keys = args.keys.address(block.col_origin, block.band.cols, block.kv_head, tile.col);
      load_keys(keys, tile);
    }
    if (owes_values) load_values(behind);
    behind = keys;
    owes_values = has_tile;
  }

  FLASH_EXT_DEVICE void load_keys(TileAddress from, Tile tile) {
    k_writer.acquire(shared.k_ring);
    shared.tiles[k_writer.stage] = tile;
    load(shared.k[k_writer.stage], args.k, from, k_writer.expect(shared.k_ring, Shared::KTile::kBytes));
    k_writer.advance();
  }

  FLASH_EXT_DEVICE void load_values(TileAddress from) {
    v_writer.acquire(shared.v_ring);
    load(shared.v[v_writer.stage], args.v, from, v_writer.expect(shared.v_ring, Shared::VTile::kBytes));
    v_writer.advance();
  }

  FLASH_EXT_DEVICE TileAddress queries_of(const Block& block, int consumer) const {
    return args.queries.address(block.row_origin, block.band.rows, args.schedule.query_head(block),
                                rows_of(block, consumer).begin);
  }

  FLASH_EXT_DEVICE void prefetch_queries(const Block& block) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      prefetch<typename Shared::QTile>(args.q, queries_of(block, consumer));
    }
  }

  FLASH_EXT_DEVICE void hand_over(const Block& block, int slot) {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Range rows = rows_of(block, consumer), seen = seen_positions(block, rows);
      // Counted from the origin. The plain tier always computes a tile.
      const int origin = block.span.origin;
      const int end = min_of(ceil_div(max_of(seen.end - origin, int{kPlain}), kCols), block.span.count);
      const int begin = min_of(max_of(seen.begin - origin, 0) / kCols, end - kPlain);
      const ForwardTask task{slot,
                             end - begin,
                             block.span.count - end,
                             begin,
                             block.seen_by_all(rows) & block.unmasked,
                             origin + (end - 1) * kCols};
      const TileAddress from = queries_of(block, consumer);

      auto& ring = shared.q_ring[consumer];
      q_writer.acquire(ring);
      shared.tasks[consumer][q_writer.stage] = task;
      load(shared.q[consumer][q_writer.stage], args.q, from, q_writer.expect(ring, Shared::QTile::kBytes));
    }
    q_writer.advance();
  }

  FLASH_EXT_DEVICE void dismiss_consumers() {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      q_writer.acquire(shared.q_ring[consumer]);
      shared.tasks[consumer][q_writer.stage].tiles = -1;
      q_writer.expect(shared.q_ring[consumer], 0);
    }
  }
};

template <class Config>
struct ForwardConsumer {
  static constexpr DType kType = Config::kType;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;
  static constexpr bool kQueriesInRegisters = Config::kTiles.rows_in_registers;

  const ForwardArgs& args;
  ForwardShared<Config>& shared;
  const int consumer;
  const Turns<Config::kTiles.consumers> turns{consumer, args.schedule.takes_turns};
  RingReader<Config::kTiles.row_stages> q_reader;
  RingReader<Config::kTiles.qk_stages> k_reader;
  RingReader<Config::kTiles.v_stages> v_reader;

  ForwardTask task;  // `tiles` and `position` count down
  RegisterOperand<kType, Config::kDims.qk> queries;
  RegisterOperand<kType, kCols> weights;  // P of the tile before
  Accumulator<Config::kDims.v> out;
  OnlineSoftmax<2> softmax;

  FLASH_EXT_DEVICE void run() {
    if constexpr (kPlain) {
      run_overlapped();
    } else {
      run_in_order();
    }
    shared.staging.drain();
  }

  FLASH_EXT_DEVICE void run_overlapped() {
    take_task();
    while (task.tiles > 0) {
      skip_steps(task.skipped_before);
      fill_step();
      while (true) {
        while (task.tiles > 0) inner_step();
        const int finished = task.block, skipped_after = task.skipped_after;
        // The next task may not come until the tiles to skip have been handed back.
        if (skipped_after == 0) take_task();
        if (task.tiles <= 0 || task.skipped_before > 0) {
          drain_step(finished);
          skip_steps(skipped_after);
          if (skipped_after > 0) take_task();
          break;
        }
        crossing_step(finished);
      }
    }
  }

  FLASH_EXT_DEVICE void run_in_order() {
    for (take_task(); task.tiles >= 0; take_task()) {
      out.clear();
      softmax.clear();
      skip_steps(task.skipped_before);
      for (; task.tiles > 0; --task.tiles, task.position -= kCols) whole_step();
      finish_shared_accesses();
      q_reader.release(shared.q_ring[consumer]);
      skip_steps(task.skipped_after);
      store(softmax, task.block);
    }
  }

  FLASH_EXT_DEVICE void whole_step() {
    Accumulator<kCols> scores;
    KeptWeights<16, kCols> kept;
    BiasReadEarly<kCols, Config::kTiles.consumers == 2> bias;
    const bool drops = args.params.options.dropout.seed != nullptr;
    start_scores(scores);
    const ScoreTile<true> tile = own();
    bias.read(tile);
    if (drops) kept.draw(tile);
    wait_for<0>(scores);
    turns.pass();
    apply_options<Config::kTier>(scores, tile, bias);
    k_reader.release(shared.k_ring);
    const auto correction = softmax.update(scores, args.params.scale.base2);
    weights.pack(scores);
    // Or the scores would be kept for these sums.
    for (float& sum : softmax.sum) cute::warpgroup_fence_operand(sum);
    if (correction.needed) correction.apply(out);
    if (drops) kept.apply(weights);
    start_output();
    finish_output();
  }

  // A task's first tile, when no product is pending.
  FLASH_EXT_DEVICE void fill_step() {
    Accumulator<kCols> scores;
    start_scores(scores);
    turns.pass();
    finish_scores<0>(scores, true);
    softmax.start(scores, args.params.scale.base2);
    weights.pack(scores);
    out.clear();
  }

  FLASH_EXT_DEVICE void inner_step() {
    Accumulator<kCols> scores;
    start_scores(scores);
    start_output();
    turns.pass();
    finish_scores<1>(scores, false);
    const auto correction = softmax.update(scores, args.params.scale.base2);
    finish_output();
    weights.pack(scores);
    if (__builtin_expect(correction.needed, false)) correction.apply(out);
  }

  // A task's first tile, under the last product of the task before.
  FLASH_EXT_DEVICE void crossing_step(int finished) {
    Accumulator<kCols> scores;
    start_scores(scores);
    start_output();
    turns.pass();
    finish_scores<1>(scores, true);
    auto finished_softmax = softmax;
    softmax.start(scores, args.params.scale.base2);
    finish_output();
    weights.pack(scores);
    pin(weights);
    store(finished_softmax, finished);
    out.clear();
  }

  // A task's last product, when no tile follows at once.
  FLASH_EXT_DEVICE void drain_step(int finished) {
    start_output();
    finish_output();
    store(softmax, finished);
  }

  // Keeps the rings and the turns moving for the consumers that do need these tiles.
  FLASH_EXT_DEVICE void skip_steps(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      turns.wait();
      turns.pass();
      k_reader.wait(shared.k_ring);
      k_reader.release(shared.k_ring);
      v_reader.wait(shared.v_ring);
      v_reader.release(shared.v_ring);
    }
  }

  FLASH_EXT_DEVICE void take_task() {
    q_reader.wait(shared.q_ring[consumer]);
    task = shared.tasks[consumer][q_reader.stage];
    if constexpr (kQueriesInRegisters) {
      auto& tile = shared.q[consumer][q_reader.stage];
      tile.read(queries, tile.own_piece(row_of_warp()));
    }
  }

  FLASH_EXT_DEVICE void start_scores(Accumulator<kCols>& scores) {
    k_reader.wait(shared.k_ring);
    turns.wait();
    if constexpr (kQueriesInRegisters) {
      start_product(scores, queries, shared.k[k_reader.stage]);
    } else {
      start_product(scores, shared.q[consumer][q_reader.stage], shared.k[k_reader.stage]);
    }
  }

  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish_scores(Accumulator<kCols>& scores, bool first) {
    wait_for<kNewerProducts>(scores);
    if (!task.clear.holds({task.position, task.position + kCols})) apply_masks(scores, own());
    task.position -= kCols;
    k_reader.release(shared.k_ring);
    --task.tiles;
    if (kQueriesInRegisters ? first : task.tiles == 0) q_reader.release(shared.q_ring[consumer]);
  }

  FLASH_EXT_DEVICE void start_output() {
    v_reader.wait(shared.v_ring);
    start_accumulation(out, weights, shared.v[v_reader.stage]);
  }

  FLASH_EXT_DEVICE void finish_output() {
    wait_for<0>(out);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE int warp_row(const Block& block) const {
    return rows_of(block, consumer).begin + row_of_warp();
  }

  FLASH_EXT_DEVICE ScoreTile<true> own() const {
    const Block& block = shared.blocks[task.block];
    const bool has_mask = args.schedule.mask.data != nullptr;
    const Range clear = has_mask ? block.seen_by_all(rows_of(block, consumer)) : task.clear;
    const Tile tile = has_mask ? shared.tiles[k_reader.stage] : Tile{task.position, false};
    return {tile,
            args.params.options,
            args.schedule.mask,
            block,
            args.schedule.query_head(block),
            warp_row(block),
            clear};
  }

  FLASH_EXT_DEVICE void store(OnlineSoftmax<2>& rows, int slot) {
    const Block& block = shared.blocks[slot];
    store_forward_results<kType>(out, rows, args.params, block, args.schedule.query_head(block),
                                 warp_row(block), shared.template store_to<kType>(args.out, args.queries));
  }
};

template <class Config>
using ForwardRoles = Roles<Config::kTiles.consumers, ForwardProducer<Config>, ForwardConsumer<Config>>;

template <class Config>
__global__ void __launch_bounds__(ForwardRoles<Config>::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  ForwardRoles<Config>::template run<ForwardShared<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
