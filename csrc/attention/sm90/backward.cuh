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
  // Shared memory is slow to answer while products read it. So with registers to spare, a step reads its
  // queries' offsets before it needs them.
  static constexpr bool kReadsEarly = kPlain && !Shared::kHoldsQueries && kCols <= 64;
  using Scores = Accumulator<kCols>;
  using Rounded = RegisterOperand<kType, kCols>;
  using OwnTile = ScoreTile<Shared::kHoldsQueries>;

  const BackwardArgs& args;
  Shared& shared;
  const int consumer;
  const Turns<Config::kTiles.consumers> turns{consumer};
  RingReader<Config::kTiles.row_stages> held_reader;
  RingReader<Config::kTiles.qk_stages> qk_reader;
  RingReader<Config::kTiles.v_stages> v_reader;
  QueryGradient<Config> query_gradient{args, shared, consumer};

  BackwardTask task;  // its steps count down
  TileLookahead<Config> tiles;
  TermsByRow<2> held_terms;
  bool any_shift;
  Accumulator<Config::kDims.qk> qk_gradient;  // dQ or dK
  Accumulator<Config::kDims.v> v_gradient;

  FLASH_EXT_DEVICE void run() {
    take_task();
    any_shift = uniform(*args.tensors.any_shift);
    for (; task.steps.left >= 0; take_task()) {
      if (task.steps.left > 0) tiles.start(block(), task.steps.position);
      qk_gradient.clear();
      v_gradient.clear();
      if constexpr (Shared::kSumsDq) {
        run_with_dq();
      } else {
        run_steps();
      }
      store();
    }
  }

  FLASH_EXT_DEVICE void run_steps() {
    if (task.steps.left == 0) release_held_unread();
    for (; task.steps.left-- > 0; Shared::advance(task.steps, args)) {
      const Tile tile = take_tile();
      if (!task.seen.overlaps({tile.col, tile.col + kCols})) {
        skip_step();
      } else if constexpr (Shared::kMakesDqk) {
        step(tile);
      } else {
        dv_step(tile);
      }
    }
  }

  FLASH_EXT_DEVICE void run_with_dq() {
    bool owes_dq = false;
    for (; task.steps.left-- > 0; Shared::advance(task.steps, args), owes_dq = true) {
      step_with_dq(take_tile(), owes_dq);
    }
    if (owes_dq) {
      typename QueryGradient<Config>::Half half;
      query_gradient.start(half, held_reader.stage);
      query_gradient.template finish<0>(half);
    } else {
      finish_shared_accesses();
    }
    held_reader.hand_back(shared.held_ring[1 - consumer]);
    release_held();
  }

  FLASH_EXT_DEVICE void step(Tile tile) {
    Rounded probabilities, gradient;
    make_gradient(probabilities, gradient, tile);
    if constexpr (Shared::kMakesDv) start_dv(probabilities);
    start_dqk(gradient);
    if (task.steps.left == 0) release_held();
    finish_step();
  }

  FLASH_EXT_DEVICE void step_with_dq(Tile tile, bool owes_dq) {
    Rounded probabilities, gradient;
    typename QueryGradient<Config>::Half half;
    make_gradient(probabilities, gradient, tile);
    const auto finish = [&] {
      query_gradient.aim(block(), Shared::query_head(task.steps, block(), args), tile.col);
      finish_step();
    };
    query_gradient.pass_on(gradient);
    // Each branch runs to the end of the step: ptxas serializes products that are pending where branches
    // join.
    if (owes_dq) {
      query_gradient.start(half, held_reader.stage);
      start_dv(probabilities);
      start_dqk(gradient);
      query_gradient.template finish<2>(half);
      finish();
    } else {
      start_dv(probabilities);
      start_dqk(gradient);
      finish();
    }
  }

  // The first half of a step: S and dP, and from them P and dS, rounded for the next products.
  FLASH_EXT_DEVICE void make_gradient(Rounded& rounded_probabilities, Rounded& rounded_gradient, Tile tile) {
    Scores scores;    // S, then P
    Scores gradient;  // dP, then dS
    KeptWeights<16, kCols> kept;
    const bool drops = !kPlain && args.params.options.dropout.seed != nullptr;

    qk_reader.wait(shared.qk_ring);
    auto terms = current_terms<kReadsEarly>();
    if constexpr (kReadsEarly && Shared::kSumsDq) terms.read_offsets();
    start_scores(scores);
    if constexpr (kReadsEarly && !Shared::kSumsDq) terms.read_offsets();
    v_reader.wait(shared.v_ring);
    start_product(gradient, shared.held_v[held_slot()], shared.streamed_v[v_reader.stage]);

    if constexpr (kPlain) {
      finish_scores<1>(scores);
      make_probabilities(scores, terms, tile);
      if constexpr (Shared::kHoldsQueries) {
        // ptxas would move the wait for dP above the exponentials, but not above this second wait for the
        // stage.
        pin(scores);
        v_reader.wait(shared.v_ring);
      }
      wait_for<0>(gradient);
      if constexpr (!Shared::kMakesDv) v_reader.release(shared.v_ring);
      softmax_gradient(gradient, scores, terms);
    } else {
      if (drops) kept.draw(own(tile));
      finish_scores<0>(scores);
      pin(gradient);
      if constexpr (!Shared::kMakesDv) v_reader.release(shared.v_ring);
      general_gradient<true>(gradient, scores, kept, terms, own(tile), args.params.scale.base2);
    }
    rounded_gradient.pack(gradient);

    if constexpr (Shared::kMakesDv) {
      pin(rounded_gradient);
      rounded_probabilities.pack(scores);
      if (drops) kept.apply(rounded_probabilities);
      pin(rounded_probabilities);
    }
  }

  FLASH_EXT_DEVICE void start_dv(Rounded& probabilities) {
    start_accumulation(v_gradient, probabilities, shared.streamed_v[v_reader.stage]);
  }

  FLASH_EXT_DEVICE void start_dqk(Rounded& gradient) {
    start_accumulation(qk_gradient, gradient, shared.streamed_qk[qk_reader.stage]);
  }

  FLASH_EXT_DEVICE void finish_step() {
    if constexpr (Shared::kMakesDv) {
      wait_for<1>(v_gradient);
      v_reader.release(shared.v_ring);
    }
    wait_for<0>(qk_gradient);
    qk_reader.release(shared.qk_ring);
  }

  // The step of a launch that makes dV alone, which needs neither dP nor dS.
  FLASH_EXT_DEVICE void dv_step(Tile tile) {
    Scores scores;
    Rounded rounded_probabilities;
    qk_reader.wait(shared.qk_ring);
    const auto terms = current_terms<false>();
    start_scores(scores);
    finish_scores<0>(scores);
    if (task.steps.left == 0) release_held();
    make_probabilities(scores, terms, tile);
    pack_weights<Config::kTier>(rounded_probabilities, scores, own(tile));

    v_reader.wait(shared.v_ring);
    start_dv(rounded_probabilities);
    qk_reader.release(shared.qk_ring);  // Only now is it certain that the terms have been read.
    wait_for<0>(v_gradient);
    v_reader.release(shared.v_ring);
  }

  // Keeps the rings and the turns moving for the consumers that do see this tile.
  FLASH_EXT_DEVICE void skip_step() {
    turns.wait();
    turns.pass();
    if (task.steps.left == 0) release_held_unread();
    qk_reader.wait(shared.qk_ring);
    qk_reader.release(shared.qk_ring);
    v_reader.wait(shared.v_ring);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE void start_scores(Scores& scores) {
    turns.wait();
    start_product(scores, shared.held_qk[held_slot()], shared.streamed_qk[qk_reader.stage]);
  }

  // The turn passes only when S is there, which keeps the consumers half a step apart.
  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish_scores(Scores& scores) {
    wait_for<kNewerProducts>(scores);
    turns.pass();
  }

  template <class Terms>
  FLASH_EXT_DEVICE void make_probabilities(Scores& scores, const Terms& terms, Tile tile) {
    apply_options<Config::kTier>(scores, own(tile));
    scores_to_probabilities(scores, terms, args.params.scale.base2);
  }

  FLASH_EXT_DEVICE const Block& block() const { return shared.blocks[task.block]; }
  FLASH_EXT_DEVICE int held_slot() const { return Shared::held_slot(consumer, held_reader.stage); }
  FLASH_EXT_DEVICE int warp_row() const { return rows_of(block(), consumer).begin + row_of_warp(); }

  FLASH_EXT_DEVICE OwnTile own(Tile tile) const {
    return {tile,       args.params.options, block(), Shared::query_head(task.steps, block(), args),
            warp_row(), task.clear};
  }

  FLASH_EXT_DEVICE void take_task() {
    if constexpr (Shared::kSumsDq) held_reader.wait(shared.held_ring[1 - consumer]);
    held_reader.wait(shared.held_ring[consumer]);
    task = shared.tasks[held_slot()];
    if constexpr (Shared::kHoldsQueries) held_terms.load(shared.terms[held_slot()], row_of_warp());
  }

  FLASH_EXT_DEVICE Tile take_tile() {
    Steps next = task.steps;
    if (next.left > 0) Shared::advance(next, args);
    return tiles.take(task.steps.position, next.position);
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
      using Terms = std::conditional_t<kOffsetsInRegisters, TermsReadEarly<kCols>, TermsByColumn<kCols>>;
      return Terms{TermsByColumn<kCols>{shared.terms[qk_reader.stage], any_shift}};
    }
  }

  FLASH_EXT_DEVICE void store() {
    const Params& params = args.params;
    const int head = Shared::kHoldsQueries ? Shared::query_head({}, block(), args) : block().kv_head;
    const int split = Shared::kHoldsQueries ? kNoSplit : block().member;
    if constexpr (Shared::kMakesDqk) {
      store_gradient<kType>(qk_gradient, params.gradient_scale,
                            Shared::kHoldsQueries ? args.tensors.dq : args.tensors.dk, block(), head,
                            warp_row(), split);
    }
    if constexpr (Shared::kMakesDv) {
      store_gradient<kType>(v_gradient, kPlain ? 1.f : params.options.dropout.scale, args.tensors.dv, block(),
                            head, warp_row(), split);
    }
  }
};

template <class Config>
using BackwardRoles = Roles<Config::kTiles.consumers, BackwardProducer<Config>, BackwardConsumer<Config>>;

template <class Config>
__global__ void __launch_bounds__(BackwardRoles<Config>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  BackwardRoles<Config>::template run<BackwardShared<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
