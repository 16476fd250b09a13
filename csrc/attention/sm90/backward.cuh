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
// (query_gradient.cuh).
#pragma once

#include "attention/sm90/backward_producer.cuh"
#include "attention/sm90/query_gradient.cuh"
#include "attention/tile/score_gradient.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
struct BackwardConsumer {
  using Shared = BackwardShared<Config>;
  static constexpr DType kType = Config::kType;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;
  static constexpr int kSumRegisters =
      (Shared::kMakesDqk * Config::kDims.qk + Shared::kMakesDv * Config::kDims.v) / 2;
  static constexpr bool kHeldVInRegisters = Config::kTiles.rows_in_registers && Shared::kMakesDp;
  // Shared memory is slow to answer while products read it, so with registers to spare a step reads its terms
  // before it needs them.
  static constexpr bool kReadsEarly =
      kPlain && !Shared::kHoldsQueries && !kHeldVInRegisters && kSumRegisters + kCols <= 192;
  static constexpr bool kDeltasFit = kCols <= 64;
  using Scores = Accumulator<kCols>;
  using Rounded = RegisterOperand<kType, kCols>;
  using OwnTile = ScoreTile<Shared::kHoldsQueries>;

  const BackwardArgs& args;
  Shared& shared;
  const int consumer;
  RingReader<Config::kTiles.row_stages> held_reader;
  RingReader<Config::kTiles.qk_stages> qk_reader;
  RingReader<Config::kTiles.v_stages> v_reader;
  QueryGradient<Config> query_gradient{args, shared, consumer};

  BackwardTask task;  // its steps count down
  Tile tile;          // of the step
  TermsByRow<2> held_terms;
  DeltaSums<2> delta_sums;
  RegisterOperand<kType, Config::kDims.v> held_v;
  bool any_shift;
  const int first_pair = kept(threadIdx.x % 4);
  Accumulator<Config::kDims.qk> qk_gradient;  // dQ or dK
  Accumulator<Config::kDims.v> v_gradient;

  FLASH_EXT_DEVICE void run() {
    take_task();
    if constexpr (!Shared::kHoldsQueries) any_shift = uniform(*args.tensors.any_shift);
    for (; task.steps.left >= 0; take_task()) {
      if constexpr (Shared::kHoldsQueries) held_terms.load(shared.terms[held_slot()], row_of_warp());
      if constexpr (kHeldVInRegisters) {
        shared.held_v[held_slot()].read(held_v, Shared::HeldV::own_piece(row_of_warp()));
      }
      qk_gradient.clear();
      v_gradient.clear();
      delta_sums.clear();
      if constexpr (Shared::kSumsDq) {
        run_with_dq();
      } else {
        run_steps();
      }
      store_dv();
      store_dqk();
      if constexpr (Shared::kSumsDeltas) {
        delta_sums.correct_terms(held_terms, args.params, args.tensors, block(),
                                 Shared::query_head({}, block(), args), warp_row());
      }
    }
    shared.staging.drain();
  }

  FLASH_EXT_DEVICE void run_steps() {
    if (task.steps.left == 0) release_held_unread();
    for (; task.steps.left-- > 0; Shared::advance(task.steps, args)) {
      if (!sees(task.steps)) {
        skip_step();
      } else if constexpr (Shared::kMakesDqk) {
        step();
      } else if constexpr (Shared::kSumsDeltas) {
        delta_step();
      } else {
        dv_steps();
      }
    }
  }

  FLASH_EXT_DEVICE void run_with_dq() {
    bool owes_dq = false;
    query_gradient.start_block(block());
    for (; task.steps.left-- > 0; Shared::advance(task.steps, args)) {
      step_with_dq(owes_dq);
      owes_dq = query_gradient.claim();
    }
    if (owes_dq) {
      typename QueryGradient<Config>::Share share;
      query_gradient.start(share, held_reader.stage);
      query_gradient.template finish<0>(share);
    } else {
      finish_shared_accesses();
    }
    held_reader.hand_back(shared.held_ring[1 - consumer]);
    release_held();
  }

  FLASH_EXT_DEVICE void step() {
    Rounded probabilities, gradient;
    make_gradient(probabilities, gradient);
    if constexpr (Shared::kMakesDv) start_dv(probabilities);
    start_dqk(gradient);
    if (task.steps.left == 0) release_held();
    finish_step();
  }

  FLASH_EXT_DEVICE void step_with_dq(bool owes_dq) {
    Rounded probabilities, gradient;
    typename QueryGradient<Config>::Share share;
    make_gradient(probabilities, gradient);
    query_gradient.write(gradient);
    // Each branch runs to the end of the step: ptxas serializes products that are pending at a join.
    if (owes_dq) {
      query_gradient.start(share, held_reader.stage);
      if constexpr (Shared::kMakesDv) start_dv(probabilities);
      start_dqk(gradient);
      query_gradient.publish();
      query_gradient.template finish<1 + Shared::kMakesDv>(share);
      finish_step();
    } else {
      if constexpr (Shared::kMakesDv) start_dv(probabilities);
      start_dqk(gradient);
      query_gradient.publish();
      finish_step();
    }
    query_gradient.aim(task.steps.member, tile.col);
  }

  FLASH_EXT_DEVICE void delta_step() {
    Scores probabilities, gradient;
    KeptWeights<16, kCols> kept;
    make_unrounded_gradient(probabilities, gradient, kept);
    delta_sums.add(gradient);
    finish_shared_accesses();  // No product has used the tile's place.
    qk_reader.release(shared.qk_ring);
    if (task.steps.left == 0) release_held();
  }

  // The first half of a step: P and dS, rounded for the next products.
  FLASH_EXT_DEVICE void make_gradient(Rounded& rounded_probabilities, Rounded& rounded_gradient) {
    Scores probabilities, gradient;
    KeptWeights<16, kCols> kept;
    make_unrounded_gradient(probabilities, gradient, kept);
    rounded_gradient.pack(gradient);
    if constexpr (Shared::kMakesDv) {
      pin(rounded_gradient);
      rounded_probabilities.pack(probabilities);
      if (drops()) kept.apply(rounded_probabilities);
      pin(rounded_probabilities);
    }
  }

  // `scores` becomes S and then P, and `gradient` dP and then dS.
  FLASH_EXT_DEVICE void make_unrounded_gradient(Scores& scores, Scores& gradient,
                                                KeptWeights<16, kCols>& kept) {
    qk_reader.wait(shared.qk_ring);
    auto terms = current_terms<kReadsEarly>();
    if constexpr (kReadsEarly) terms.read(kOffset);
    start_scores(scores);
    v_reader.wait(shared.v_ring);
    if constexpr (kHeldVInRegisters) {
      start_product(gradient, held_v, shared.streamed_v[v_reader.stage]);
    } else {
      start_product(gradient, shared.held_v[held_slot()], shared.streamed_v[v_reader.stage]);
    }

    if constexpr (kPlain) {
      wait_for<1>(scores);
      make_probabilities(scores, terms);
      if constexpr (kReadsEarly) terms.read(kDelta);
      keep_above_next_wait(scores);
      wait_for<0>(gradient);
      if constexpr (!Shared::kMakesDv) v_reader.release(shared.v_ring);
      softmax_gradient(gradient, scores, terms);
    } else {
      if (drops()) kept.draw(own());
      wait_for<0>(scores);
      pin(gradient);
      if constexpr (!Shared::kMakesDv) v_reader.release(shared.v_ring);
      general_gradient<!Shared::kSumsDeltas>(gradient, scores, kept, terms, own(), args.params.scale.base2);
    }
  }

  // ptxas would move the wait for a product above the exponentials, but not above this repeated wait.
  FLASH_EXT_DEVICE void keep_above_next_wait(Scores& probabilities) {
    pin(probabilities);
    v_reader.wait(shared.v_ring);
  }

  FLASH_EXT_DEVICE void start_dv(Rounded& probabilities) {
    start_accumulation(v_gradient, probabilities, shared.streamed_v[v_reader.stage]);
  }

  FLASH_EXT_DEVICE void start_dqk(Rounded& gradient) {
    start_accumulation(qk_gradient, gradient, shared.streamed_qk[qk_reader.stage]);
  }

  template <int kNewer>
  FLASH_EXT_DEVICE void finish_dv() {
    wait_for<kNewer>(v_gradient);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE void finish_step() {
    if constexpr (Shared::kMakesDv) finish_dv<1>();
    wait_for<0>(qk_gradient);
    qk_reader.release(shared.qk_ring);
  }

  // A launch for dV alone needs neither dP nor dS, so a step has no product to run under its exponentials.
  // The previous step's does. This takes the present step and the seen ones that follow it.
  FLASH_EXT_DEVICE void dv_steps() {
    Scores scores;
    Rounded probabilities;
    qk_reader.wait(shared.qk_ring);
    start_scores(scores);
    finish_probabilities<0>(scores);
    pack_weights<Config::kTier>(probabilities, scores, own());

    while (advance_if_seen()) {
      qk_reader.wait(shared.qk_ring);
      start_scores(scores);
      v_reader.wait(shared.v_ring);
      start_dv(probabilities);
      finish_probabilities<1>(scores);
      finish_dv<0>();
      pack_weights<Config::kTier>(probabilities, scores, own());
    }

    v_reader.wait(shared.v_ring);
    start_dv(probabilities);
    finish_dv<0>();
  }

  template <int kNewer>
  FLASH_EXT_DEVICE void finish_probabilities(Scores& scores) {
    wait_for<kNewer>(scores);
    if (task.steps.left == 0) release_held();
    make_probabilities(scores, current_terms<false>());
    if constexpr (kNewer > 0) keep_above_next_wait(scores);
    finish_shared_accesses();  // No product has used the terms yet.
    qk_reader.release(shared.qk_ring);
  }

  FLASH_EXT_DEVICE bool advance_if_seen() {
    Steps next = task.steps;
    Shared::advance(next, args);
    if (next.left-- == 0 || !sees(next)) return false;
    task.steps = next;
    return true;
  }

  FLASH_EXT_DEVICE bool sees(const Steps& steps) const {
    return task.seen.overlaps({steps.position, steps.position + kCols});
  }

  // Keeps the rings moving for the consumers that do see this tile.
  FLASH_EXT_DEVICE void skip_step() {
    if (task.steps.left == 0) release_held_unread();
    qk_reader.wait(shared.qk_ring);
    qk_reader.release(shared.qk_ring);
    v_reader.wait(shared.v_ring);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE void start_scores(Scores& scores) {
    tile = {task.steps.position, false};
    if constexpr (!kPlain) locate_tile();
    start_product(scores, shared.held_qk[held_slot()], shared.streamed_qk[qk_reader.stage]);
  }

  template <class Terms>
  FLASH_EXT_DEVICE void make_probabilities(Scores& scores, const Terms& terms) {
    if constexpr (!kPlain) {
      apply_options<Config::kTier>(scores, own());
    } else if (!task.clear.holds({tile.col, tile.col + kCols})) {
      locate_tile();
      apply_masks(scores, own());
    }
    scores_to_probabilities(scores, terms, args.params.scale.base2);
  }

  FLASH_EXT_DEVICE void locate_tile() {
    if (has_mask()) tile = shared.tiles[qk_reader.stage];
  }

  FLASH_EXT_DEVICE bool drops() const { return !kPlain && args.params.options.dropout.seed != nullptr; }
  FLASH_EXT_DEVICE bool has_mask() const { return args.schedule.mask.data != nullptr; }
  FLASH_EXT_DEVICE const Block& block() const { return shared.blocks[task.block]; }
  FLASH_EXT_DEVICE int held_slot() const { return Shared::held_slot(consumer, held_reader.stage); }
  FLASH_EXT_DEVICE int warp_row() const { return rows_of(block(), consumer).begin + row_of_warp(); }

  FLASH_EXT_DEVICE OwnTile own() const {
    const Range clear = has_mask() ? Shared::clear_cols(block(), rows_of(block(), consumer)) : task.clear;
    return {tile,
            args.params.options,
            args.schedule.mask,
            block(),
            Shared::query_head(task.steps, block(), args),
            warp_row(),
            clear};
  }

  FLASH_EXT_DEVICE void take_task() {
    if constexpr (Shared::kSumsDq) held_reader.wait(shared.held_ring[1 - consumer]);
    held_reader.wait(shared.held_ring[consumer]);
    task = shared.tasks[held_slot()];
  }

  FLASH_EXT_DEVICE void release_held() { held_reader.release(shared.held_ring[consumer]); }

  // When no product may have run since the task was read.
  FLASH_EXT_DEVICE void release_held_unread() {
    finish_shared_accesses();
    release_held();
  }

  template <bool kOffsetsInRegisters>
  FLASH_EXT_DEVICE auto current_terms() const {
    if constexpr (Shared::kHoldsQueries) {
      return held_terms;
    } else {
      using Terms =
          std::conditional_t<kOffsetsInRegisters, TermsReadEarly<kCols, kDeltasFit>, TermsByColumn<kCols>>;
      return Terms{TermsByColumn<kCols>{shared.terms[qk_reader.stage], any_shift, first_pair}};
    }
  }

  FLASH_EXT_DEVICE void store_dqk() {
    if constexpr (Shared::kMakesDqk) {
      store(qk_gradient, args.params.gradient_scale,
            Shared::kHoldsQueries ? args.tensors.dq : args.tensors.dk, args.qk_gradient);
    }
  }

  FLASH_EXT_DEVICE void store_dv() {
    if constexpr (Shared::kMakesDv) {
      store(v_gradient, kPlain ? 1.f : args.params.options.dropout.scale, args.tensors.dv, args.v_gradient);
    }
  }

  template <int kWidth>
  FLASH_EXT_DEVICE void store(Accumulator<kWidth>& values, float factor, const GradientTensor& tensor,
                              const CUtensorMap& map) {
    const int head = Shared::kHoldsQueries ? Shared::query_head({}, block(), args) : block().kv_head;
    store_gradient<kType>(values, factor, tensor, block(), head, warp_row(),
                          Shared::kHoldsQueries ? kNoSplit : block().member,
                          shared.template store_to<kType>(map, args.held.axis));
  }
};

template <class Config>
using BackwardRoles = Roles<Config::kTiles.consumers, BackwardProducer<Config>, BackwardConsumer<Config>,
                            BackwardShared<Config>::kHoldsQueries>;

template <class Config>
__global__ void __launch_bounds__(BackwardRoles<Config>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  BackwardRoles<Config>::template run<BackwardShared<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
