// Attention backward on Hopper.
//
// One kernel serves both sides of the score matrix. A persistent CTA holds a block of rows and streams the
// other side past it; each consumer owns 64 of the rows and sums their gradients in registers:
//
//     holding Q and dO:   S = Q K^T     dP = dO V^T     dQ += dS K
//     holding K and V:    S^T = K Q^T   dP^T = V dO^T   dK += dS^T Q    dV += P^T dO
//
// With a launch for each side, no gradient is shared between CTAs and the result is the same bits every time,
// but S and dP are made twice. So where it pays, the launch that holds keys makes dQ too
// (query_gradient.cuh), or the launch that holds queries stores P and dS (stored_backward.cuh).
//
// This file has the consumers' loop for each kind of launch. backward_step.cuh makes their P and dS, and
// backward_consumer.cuh takes the operands that backward_producer.cuh loads. In names, `qk` is Q or K and `v`
// is dO or V, whichever the side has.
#pragma once

#include <tuple>

#include "attention/sm90/backward_producer.cuh"
#include "attention/sm90/backward_step.cuh"
#include "attention/sm90/query_gradient.cuh"
#include "attention/sm90/score_strips.cuh"
#include "attention/tile/delta_sums.cuh"

namespace flash_ext::attention::sm90 {

// dQ and dK differ only in which side is held.
template <class Config>
struct DqOrDkLoop {
  using Step = BackwardStep<Config>;
  BackwardConsumer<Config> consumer;
  Accumulator<Config::kDims.qk> sum{};

  FLASH_EXT_DEVICE void run() {
    consumer.for_each_block([&] {
      sum.clear();
      consumer.for_each_seen_step([&] { step(); });
      consumer.store_dq_or_dk(sum);
    });
  }

  FLASH_EXT_DEVICE void step() {
    typename Step::Rounded ds;
    Step::make_ds(consumer, ds);
    start_accumulation(sum, ds, consumer.streamed_qk());
    consumer.release_held_if_last();
    wait_for<0>(sum);
    consumer.release_qk();
  }
};

// The loop for dQ, which also stores P and dS. Both slices of a wide head have both, and each stores one.
template <class Config>
struct DqAndScoresLoop {
  using Step = BackwardStep<Config>;
  using Rounded = typename Step::Rounded;
  BackwardConsumer<Config> consumer;
  Accumulator<Config::kDims.qk> dq{};

  FLASH_EXT_DEVICE void run() {
    consumer.for_each_block([&] {
      const BackwardArgs& args = consumer.args;
      const StripWriter strips(args.tensors.stored, args.params.problem, args.chunk, consumer.block(),
                               consumer.index);
      dq.clear();
      consumer.for_each_seen_step([&] { step(strips); });
      consumer.store_dq_or_dk(dq);
    });
  }

  FLASH_EXT_DEVICE void step(const StripWriter& strips) {
    Rounded p, ds;
    Step::make_p_and_ds(consumer, p, ds);
    start_accumulation(dq, ds, consumer.streamed_qk());
    consumer.release_held_if_last();
    const int slice = consumer.shared.slice();
    strips.write(StoredScores::kProbabilities, p, consumer.tile.col, slice == 0);
    strips.write(StoredScores::kGradient, ds, consumer.tile.col, slice == Config::kTiles.slices - 1);
    wait_for<0>(dq);
    consumer.release_qk();
  }
};

template <class Config>
struct DkAndDvLoop {
  using Step = BackwardStep<Config>;
  BackwardConsumer<Config> consumer;
  Accumulator<Config::kDims.qk> dk{};
  Accumulator<Config::kDims.v> dv{};

  FLASH_EXT_DEVICE void run() {
    consumer.for_each_block([&] {
      dk.clear();
      dv.clear();
      consumer.for_each_seen_step([&] { step(); });
      consumer.store_dv(dv);
      consumer.store_dq_or_dk(dk);
    });
  }

  FLASH_EXT_DEVICE void step() {
    typename Step::Rounded p, ds;
    Step::make_p_and_ds(consumer, p, ds);
    start_accumulation(dv, p, consumer.streamed_v());
    start_accumulation(dk, ds, consumer.streamed_qk());
    consumer.release_held_if_last();
    wait_for<1>(dv);
    consumer.release_v();
    wait_for<0>(dk);
    consumer.release_qk();
  }
};

// dV alone needs neither dP nor dS, so a step has no product of its own to run under its exponentials. The
// previous step's dV does that.
template <class Config>
struct DvLoop {
  using Step = BackwardStep<Config>;
  BackwardConsumer<Config> consumer;
  Accumulator<Config::kDims.v> dv{};

  FLASH_EXT_DEVICE void run() {
    consumer.for_each_block([&] {
      dv.clear();
      consumer.for_each_seen_step([&] { steps(); });
      consumer.store_dv(dv);
    });
  }

  // The present step and the seen ones that follow it.
  FLASH_EXT_DEVICE void steps() {
    typename Step::Scores scores;
    typename Step::Rounded p;
    consumer.wait_qk();
    Step::start_scores(consumer, scores);
    finish_probabilities<0>(scores);
    pack_weights<Config::kTier>(p, scores, consumer.score_tile());

    while (consumer.advance_if_seen()) {
      consumer.wait_qk();
      Step::start_scores(consumer, scores);
      consumer.wait_v();
      start_accumulation(dv, p, consumer.streamed_v());
      finish_probabilities<1>(scores);
      wait_for<0>(dv);
      consumer.release_v();
      pack_weights<Config::kTier>(p, scores, consumer.score_tile());
    }

    consumer.wait_v();
    start_accumulation(dv, p, consumer.streamed_v());
    wait_for<0>(dv);
    consumer.release_v();
  }

  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish_probabilities(typename Step::Scores& scores) {
    wait_for<kNewerProducts>(scores);
    consumer.release_held_if_last();
    consumer.send(scores);
    consumer.add_received(scores);
    Step::make_probabilities(consumer, scores, consumer.terms());
    if constexpr (kNewerProducts > 0) Step::keep_above_next_wait(consumer, scores);
    // No product has used the terms yet, so the producer could overwrite them before their reads are done.
    finish_shared_accesses();
    consumer.release_qk();
  }
};

// dK, dV where there is room for it, and the sums of dQ. A step makes this consumer's share of the previous
// step's dQ. That needs both consumers' dS, so neither skips a tile.
template <class Config>
struct SummedDqLoop {
  using Step = BackwardStep<Config>;
  using Rounded = typename Step::Rounded;
  using Share = typename QueryGradient<Config>::Share;
  static constexpr bool kMakesDv = makes_dv(Config::kGradients);
  BackwardConsumer<Config> consumer;
  QueryGradient<Config> dq{consumer.args, consumer.shared, consumer.index};
  Accumulator<Config::kDims.qk> dk{};
  Accumulator<Config::kDims.v> dv{};

  FLASH_EXT_DEVICE void run() {
    consumer.for_each_block([&] {
      dk.clear();
      dv.clear();
      steps();
      if constexpr (kMakesDv) consumer.store_dv(dv);
      consumer.store_dq_or_dk(dk);
    });
  }

  FLASH_EXT_DEVICE void steps() {
    bool owes_dq = false;
    dq.start_block(consumer.block());
    consumer.for_each_step([&] {
      step(owes_dq);
      owes_dq = dq.claim();
    });
    if (owes_dq) {
      Share share;
      dq.start(share, consumer.held_reader.stage);
      dq.template finish<0>(share, consumer.block());
    } else {
      // In a block without steps, the producer could overwrite the task before its read is done.
      finish_shared_accesses();
    }
    consumer.release_all_held();
  }

  FLASH_EXT_DEVICE void step(bool owes_dq) {
    Rounded p, ds;
    Share share;
    Step::make_p_and_ds(consumer, p, ds);
    consumer.locate_tile();
    dq.write(ds, consumer.ds_piece, consumer.block());
    // Each branch runs to the end of the step: ptxas serializes products that are pending at a join.
    if (owes_dq) {
      dq.start(share, consumer.held_reader.stage);
      start_dv_and_dk(p, ds);
      dq.publish();
      dq.template finish<1 + kMakesDv>(share, consumer.block());
      finish_dv_and_dk();
    } else {
      start_dv_and_dk(p, ds);
      dq.publish();
      finish_dv_and_dk();
    }
    dq.aim(consumer.task.steps.member, consumer.tile.col);
  }

  FLASH_EXT_DEVICE void start_dv_and_dk(Rounded& p, Rounded& ds) {
    if constexpr (kMakesDv) start_accumulation(dv, p, consumer.streamed_v());
    start_accumulation(dk, ds, consumer.streamed_qk());
  }

  FLASH_EXT_DEVICE void finish_dv_and_dk() {
    if constexpr (kMakesDv) {
      wait_for<1>(dv);
      consumer.release_v();
    }
    wait_for<0>(dk);
    consumer.release_qk();
  }
};

// The loop for dQ, with the sum of each row of dS in place of the last product (tile/delta_sums.cuh).
template <class Config>
struct DeltasLoop {
  using Step = BackwardStep<Config>;
  BackwardConsumer<Config> consumer;
  DeltaSums<2> sums{};

  FLASH_EXT_DEVICE void run() {
    consumer.for_each_block([&] {
      sums.clear();
      consumer.for_each_seen_step([&] { step(); });
      if (consumer.shared.slice() > 0) return;  // Both have the same sums.
      sums.correct_terms(consumer.held_terms, consumer.args.params, consumer.args.tensors, consumer.block(),
                         consumer.held_query_head(), consumer.warp_row());
    });
  }

  FLASH_EXT_DEVICE void step() {
    typename Step::Scores ds;
    Step::make_unrounded_ds(consumer, ds);
    sums.add(ds);
    // No product has used the tile's place, so the producer could overwrite it before its read is done.
    finish_shared_accesses();
    consumer.release_qk();
    consumer.release_held_if_last();
  }
};

// In the order of Gradients.
template <class Config>
using BackwardLoop = std::tuple_element_t<
    static_cast<int>(Config::kGradients),
    std::tuple<DqOrDkLoop<Config>, DqOrDkLoop<Config>, DvLoop<Config>, DkAndDvLoop<Config>,
               SummedDqLoop<Config>, SummedDqLoop<Config>, DeltasLoop<Config>, DqAndScoresLoop<Config>>>;

// What Roles gives a loop initializes its first member, the consumer.
template <class Config>
using BackwardRoles = Roles<Config::kTiles.consumers, BackwardProducer<Config>, BackwardLoop<Config>,
                            BackwardShared<Config>::kHoldsQueries || Config::kTiles.slices != 1>;

template <class Config>
__global__ void __launch_bounds__(BackwardRoles<Config>::kThreads, Config::kTiles.ctas_per_sm())
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  BackwardRoles<Config>::template run<BackwardShared<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
