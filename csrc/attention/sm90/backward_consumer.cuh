// A consumer of the Hopper backward kernel: where it is in its work, the operands that the producer has
// loaded for that place, and the way out for its results. The loops in backward.cuh drive it.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "attention/tile/score_gradient.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
struct BackwardConsumer {
  using Shared = BackwardShared<Config>;
  static constexpr DType kType = Config::kType;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;
  static constexpr bool kHeldVInRegisters = Config::kTiles.rows_in_registers && Shared::kMakesDp;

  const BackwardArgs& args;
  Shared& shared;
  const int index;  // among the CTA's consumers
  RingReader<Config::kTiles.row_stages> held_reader{};
  RingReader<Config::kTiles.qk_stages> qk_reader{};
  RingReader<Config::kTiles.v_stages> v_reader{};
  const int mailbox = Config::kTiles.slices > 1 ? consumer_warp() : 0;
  Exchange exchange{};

  BackwardTask task{};  // its steps count down
  Tile tile{};          // of the step
  TermsByRow<2> held_terms{};
  RegisterOperand<kType, Config::kDims.v> held_v_registers{};
  bool any_shift = false;  // of any query of the call
  // This thread's places in a tile of dS and among the terms. Only QueryGradient uses the first, but it also
  // has the compiler make row_of_warp() once, up here. Without it the general launch for dQ spills.
  const int ds_piece = kept(Shared::DsTile::own_piece(row_of_warp()));
  const int first_pair = kept(threadIdx.x % 4);

  // Calls run() for each block that the producer hands over, once the held operands have landed.
  template <class Run>
  FLASH_EXT_DEVICE void for_each_block(Run run) {
    take_task();
    if constexpr (!Shared::kHoldsQueries) any_shift = uniform(*args.tensors.any_shift);
    for (; task.steps.left >= 0; take_task()) {
      if constexpr (Shared::kHoldsQueries) held_terms.load(shared.terms[held_slot()], row_of_warp());
      if constexpr (kHeldVInRegisters) {
        shared.held_v[held_slot()].read(held_v_registers, Shared::HeldV::own_piece(row_of_warp()));
      }
      run();
    }
    shared.staging.drain();
    exchange.close(own_mailbox());
  }

  // step() must release both streamed operands.
  template <class Step>
  FLASH_EXT_DEVICE void for_each_step(Step step) {
    for (; task.steps.left-- > 0; Shared::advance(task.steps, args)) step();
  }

  // Skips the tiles that none of this consumer's rows see. step() must also call `release_held_if_last`.
  template <class Step>
  FLASH_EXT_DEVICE void for_each_seen_step(Step step) {
    if (task.steps.left == 0) release_held_unread();  // a block without steps
    for (; task.steps.left-- > 0; Shared::advance(task.steps, args)) {
      if (!sees(task.steps)) {
        skip_step();
      } else {
        step();
      }
    }
  }

  // Lets one call of step() go on to the next step, if there is one and it is seen.
  FLASH_EXT_DEVICE bool advance_if_seen() {
    Steps next = task.steps;
    Shared::advance(next, args);
    if (next.left-- == 0 || !sees(next)) return false;
    task.steps = next;
    return true;
  }

  // The operands. `wait_*` waits for the producer's load to land. The producer in turn waits for every
  // reading warp's `release_*` before it overwrites the buffer, so products that read it must have finished.

  FLASH_EXT_DEVICE auto& held_qk() const { return shared.held_qk[held_slot()]; }
  FLASH_EXT_DEVICE auto& held_v() const {
    if constexpr (kHeldVInRegisters) {
      return held_v_registers;
    } else {
      return shared.held_v[held_slot()];
    }
  }
  // Called once S and dP are finished, so that the next block's rows load under the last products.
  FLASH_EXT_DEVICE void release_held_if_last() {
    if (task.steps.left == 0) release_held();
  }
  // Where dQ is summed, both consumers read all keys, so the producer waits for both before it replaces any.
  FLASH_EXT_DEVICE void release_all_held() {
    held_reader.hand_back(shared.held_ring[1 - index]);
    release_held();
  }

  // This ring also guards the tile's place and, where queries are streamed, their terms.
  FLASH_EXT_DEVICE void wait_qk() { qk_reader.wait(shared.qk_ring); }
  FLASH_EXT_DEVICE auto& streamed_qk() const { return shared.streamed_qk[qk_reader.stage]; }
  FLASH_EXT_DEVICE void release_qk() { qk_reader.release(shared.qk_ring); }

  FLASH_EXT_DEVICE void wait_v() { v_reader.wait(shared.v_ring); }
  FLASH_EXT_DEVICE auto& streamed_v() const { return shared.streamed_v[v_reader.stage]; }
  FLASH_EXT_DEVICE void release_v() { v_reader.release(shared.v_ring); }

  // These two complete S or dP, if this CTA has only a slice of the channels.
  FLASH_EXT_DEVICE void send(const Accumulator<kCols>& part) { exchange.send(part, own_mailbox()); }
  FLASH_EXT_DEVICE void add_received(Accumulator<kCols>& part) { exchange.add_received(part, own_mailbox()); }

  // Of the step's queries.
  FLASH_EXT_DEVICE auto terms() const {
    if constexpr (Shared::kHoldsQueries) {
      return held_terms;
    } else {
      return TermsByColumn<kCols>{shared.terms[qk_reader.stage], any_shift, first_pair};
    }
  }

  FLASH_EXT_DEVICE const Block& block() const { return shared.blocks[task.block]; }
  FLASH_EXT_DEVICE int warp_row() const { return rows_of(block(), index).begin + row_of_warp(); }
  FLASH_EXT_DEVICE int held_query_head() const { return Shared::query_head({}, block(), args); }

  // A tile lies at the step's position, unless a mask has left tiles out. Then its place must be read.
  FLASH_EXT_DEVICE void assume_tile() { tile = {task.steps.position, false}; }
  FLASH_EXT_DEVICE void locate_tile() {
    if (has_mask()) tile = shared.tiles[qk_reader.stage];
  }

  FLASH_EXT_DEVICE ScoreTile<Shared::kHoldsQueries> score_tile() const {
    const Range clear = has_mask() ? block().seen_by_all(rows_of(block(), index)) : task.clear;
    return {tile,
            args.params.options,
            args.schedule.mask,
            block(),
            Shared::query_head(task.steps, block(), args),
            warp_row(),
            clear};
  }

  FLASH_EXT_DEVICE bool drops() const { return !kPlain && args.params.options.dropout.seed != nullptr; }

  FLASH_EXT_DEVICE void store_dq_or_dk(Accumulator<Config::kDims.qk>& sum) {
    store(sum, args.params.gradient_scale, Shared::kHoldsQueries ? args.tensors.dq : args.tensors.dk,
          args.qk_gradient);
  }

  FLASH_EXT_DEVICE void store_dv(Accumulator<Config::kDims.v>& sum) {
    store(sum, kPlain ? 1.f : args.params.options.dropout.scale, args.tensors.dv, args.v_gradient);
  }

 private:
  FLASH_EXT_DEVICE int held_slot() const { return Shared::held_slot(index, held_reader.stage); }
  FLASH_EXT_DEVICE auto& own_mailbox() const { return shared.mail[mailbox]; }
  FLASH_EXT_DEVICE bool has_mask() const { return args.schedule.mask.data != nullptr; }
  FLASH_EXT_DEVICE void release_held() { held_reader.release(shared.held_ring[index]); }

  // Waits for the producer to write the task and for the held operands to land. A share of dQ reads the other
  // consumer's keys too.
  FLASH_EXT_DEVICE void take_task() {
    if constexpr (Shared::kSumsDq) held_reader.wait(shared.held_ring[1 - index]);
    held_reader.wait(shared.held_ring[index]);
    task = shared.tasks[held_slot()];
  }

  FLASH_EXT_DEVICE bool sees(const Steps& steps) const {
    return task.seen.overlaps({steps.position, steps.position + kCols});
  }

  // The producer waits for this consumer's release even of tiles that only the others need.
  FLASH_EXT_DEVICE void skip_step() {
    if (task.steps.left == 0) release_held_unread();
    wait_qk();
    release_qk();
    wait_v();
    release_v();
  }

  // If no product has run since the task's read, the producer could overwrite it before that read is done.
  FLASH_EXT_DEVICE void release_held_unread() {
    finish_shared_accesses();
    release_held();
  }

  template <int kWidth>
  FLASH_EXT_DEVICE void store(Accumulator<kWidth>& values, float factor, const GradientTensor& tensor,
                              const CUtensorMap& map) {
    const int head = Shared::kHoldsQueries ? held_query_head() : block().kv_head;
    store_gradient<kType>(values, factor, tensor, block(), head, warp_row(), Shared::slice(),
                          Shared::kHoldsQueries ? kNoSplit : block().split.index,
                          shared.template store_to<kType>(map, args.held.axis));
  }
};

}  // namespace flash_ext::attention::sm90
