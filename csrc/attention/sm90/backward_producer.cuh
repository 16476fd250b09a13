// The thread that finds a CTA's blocks and starts every load of the Hopper backward kernel.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "attention/tile/delta_sums.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
struct BackwardProducer {
  using Shared = BackwardShared<Config>;
  static constexpr int kConsumers = Config::kTiles.consumers;
  static constexpr int kCols = Config::kTiles.cols;

  const BackwardArgs& args;
  Shared& shared;
  RingWriter<Config::kTiles.row_stages> held_writer;
  RingWriter<Config::kTiles.qk_stages> qk_writer;
  RingWriter<Config::kTiles.v_stages> v_writer;

  static FLASH_EXT_DEVICE void find_blocks(const BackwardArgs& args, Shared& shared) {
    sm90::find_blocks<Config, false>(args.schedule, shared.blocks, [&](const Block& block) {
      return !Shared::kSumsDeltas ||
             has_sensitive_rows<Config::kTiles.rows()>(args.params.problem, args.tensors, block,
                                                       Shared::query_head({}, block, args));
    });
  }

  FLASH_EXT_DEVICE void run() {
    for (BlockReader blocks(shared.blocks); blocks.next();) {
      const Block& block = shared.blocks[blocks.slot];
      Steps steps = Steps::of<Shared::kHoldsQueries, kCols>(block, args.schedule);
      // The first streamed tiles go ahead, since their buffers come free before the held ones do.
      if constexpr (Config::kTiles.row_stages == 1) prefetch_held(block);
      for (bool first = true; first || steps.left > 0;
           first = false, --steps.left, Shared::advance(steps, args)) {
        blocks.near_end(steps.left);
        if (steps.left > 0) stream(block, steps);
        if (first) hand_over(block, blocks.slot, steps);
      }
    }
    dismiss_consumers();
  }

  // Loads a step's two operands, each once all consumers have released its buffer.
  FLASH_EXT_DEVICE void stream(const Block& block, const Steps& steps) {
    const Tile tile = block.gaps.tile_at<kCols>(steps.position);
    const int head = Shared::kHoldsQueries ? block.kv_head : Shared::query_head(steps, block, args);
    const TileAddress from = args.streamed.axis.address(block.col_origin, block.band.cols, head, tile.col)
                                 .in_slice(Shared::slice());

    auto& qk = shared.streamed_qk[qk_writer.stage];
    qk_writer.acquire(shared.qk_ring);
    shared.tiles[qk_writer.stage] = tile;
    Barrier& landed =
        qk_writer.expect(shared.qk_ring, qk.kBytes + (Shared::kHoldsQueries ? 0 : Shared::Terms::kBytes));
    load(qk, args.streamed.qk, from, landed);
    if constexpr (!Shared::kHoldsQueries) {
      load_terms(qk_writer.stage, block, block.col_origin, block.band.cols, head, tile.col, landed);
    }
    qk_writer.advance();

    auto& v = shared.streamed_v[v_writer.stage];
    v_writer.acquire(shared.v_ring);
    load(v, args.streamed.v, from, v_writer.expect(shared.v_ring, v.kBytes));
    v_writer.advance();
  }

  FLASH_EXT_DEVICE void load_terms(int slot, const Block& block, int origin, int length, int head, int row,
                                   Barrier& landed) const {
    load(shared.terms[slot], args.terms,
         address_of_terms(args.params.problem, block.sequence, origin, length, head, row), landed);
  }

  FLASH_EXT_DEVICE TileAddress held_address(const Block& block, int row) const {
    const int head = Shared::kHoldsQueries ? Shared::query_head({}, block, args) : block.kv_head;
    return args.held.axis.address(block.row_origin, block.band.rows, head, row).in_slice(Shared::slice());
  }

  FLASH_EXT_DEVICE void prefetch_held(const Block& block) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const TileAddress from = held_address(block, rows_of(block, consumer).begin);
      prefetch<typename Shared::HeldQk>(args.held.qk, from);
      if constexpr (Shared::kMakesDp) prefetch<typename Shared::HeldV>(args.held.v, from);
    }
  }

  // Gives each consumer its task and its rows, once it has released the ones that were in their place.
  FLASH_EXT_DEVICE void hand_over(const Block& block, int block_slot, const Steps& steps) {
    const int bytes = sizeof(shared.held_qk[0]) + (Shared::kMakesDp ? sizeof(shared.held_v[0]) : 0) +
                      (Shared::kHoldsQueries ? Shared::Terms::kBytes : 0);
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Range rows = rows_of(block, consumer);
      const BackwardTask task{steps, block_slot, seen_positions(block, rows), block.clear_positions(rows)};
      const int slot = Shared::held_slot(consumer, held_writer.stage);

      held_writer.acquire(shared.held_ring[consumer]);
      shared.tasks[slot] = task;
      Barrier& landed = held_writer.expect(shared.held_ring[consumer], bytes);
      const TileAddress from = held_address(block, rows.begin);
      load(shared.held_qk[slot], args.held.qk, from, landed);
      if constexpr (Shared::kMakesDp) load(shared.held_v[slot], args.held.v, from, landed);
      if constexpr (Shared::kHoldsQueries) {
        load_terms(slot, block, block.row_origin, block.band.rows, from.head, rows.begin, landed);
      }
    }
    held_writer.advance();
  }

  // Each consumer waits for a next task, so it gets one that ends its loop.
  FLASH_EXT_DEVICE void dismiss_consumers() {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      held_writer.acquire(shared.held_ring[consumer]);
      shared.tasks[Shared::held_slot(consumer, held_writer.stage)].steps.left = -1;
      held_writer.expect(shared.held_ring[consumer], 0);
    }
  }
};

}  // namespace flash_ext::attention::sm90
