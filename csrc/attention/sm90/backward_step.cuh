// The first half of a step, which the launches of the Hopper backward kernel share: from the operands to the
// probabilities P and the scores' gradient dS. Where keys are held, each of these is its transpose.
#pragma once

#include "attention/sm90/backward_consumer.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
struct BackwardStep {
  using Consumer = BackwardConsumer<Config>;
  using Shared = BackwardShared<Config>;
  static constexpr int kCols = Consumer::kCols;
  static constexpr bool kPlain = Consumer::kPlain;
  static constexpr bool kSliced = Config::kTiles.slices > 1;
  using Scores = Accumulator<kCols>;
  using Rounded = RegisterOperand<Config::kType, kCols>;

  // Each of these three waits for both streamed operands, releases V or dO unless dV needs it, and leaves no
  // product running.
  static FLASH_EXT_DEVICE void make_unrounded_ds(Consumer& consumer, Scores& ds) {
    Scores p;
    KeptWeights<16, kCols> kept;
    make_unrounded(consumer, p, ds, kept);
  }

  static FLASH_EXT_DEVICE void make_ds(Consumer& consumer, Rounded& ds) {
    Scores gradient;
    make_unrounded_ds(consumer, gradient);
    ds.pack(gradient);
  }

  // `p` is after dropout, and is made only for dV.
  static FLASH_EXT_DEVICE void make_p_and_ds(Consumer& consumer, Rounded& p, Rounded& ds) {
    Scores probabilities, gradient;
    KeptWeights<16, kCols> kept;
    make_unrounded(consumer, probabilities, gradient, kept);
    ds.pack(gradient);
    if constexpr (Shared::kMakesDv || Shared::kStoresScores) {
      pin(ds);
      p.pack(probabilities);
      if (consumer.drops()) kept.apply(p);
      pin(p);
    }
  }

  // The parts of those, for the launch that needs P alone.

  static FLASH_EXT_DEVICE void start_scores(Consumer& consumer, Scores& scores) {
    consumer.assume_tile();
    if constexpr (!kPlain) consumer.locate_tile();
    start_product(scores, consumer.held_qk(), consumer.streamed_qk());
  }

  template <class Terms>
  static FLASH_EXT_DEVICE void make_probabilities(Consumer& consumer, Scores& scores, const Terms& terms) {
    if constexpr (!kPlain) {
      apply_options<Config::kTier>(scores, consumer.score_tile());
    } else if (!consumer.task.clear.holds({consumer.tile.col, consumer.tile.col + kCols})) {
      consumer.locate_tile();
      apply_masks(scores, consumer.score_tile());
    }
    scores_to_probabilities(scores, terms, consumer.args.params.scale.base2);
  }

  // ptxas would move the wait for a product above the exponentials, but not above a wait on a barrier. This
  // one has been passed before, so it waits for nobody.
  static FLASH_EXT_DEVICE void keep_above_next_wait(Consumer& consumer, Scores& probabilities) {
    // ptxas lets some exponentials slip past each such wait. Only where they set the pace do more waits pay.
    constexpr int kWaits = Config::kDims.qk == 64 && Config::kGradients == Gradients::kAll ? 3 : 1;
#pragma unroll
    for (int i = 0; i < kWaits; ++i) {
      pin(probabilities);
      consumer.wait_v();
    }
  }

 private:
  // Shared memory is slow to answer while products read it. So where the sums of dK and dV, S and dP leave
  // registers to spare, a step reads its terms before it needs them.
  static constexpr int kSumRegisters = (Config::kDims.qk + (Shared::kMakesDv ? Config::kDims.v : 0)) / 2;
  static constexpr bool kReadsEarly = kPlain && !Shared::kHoldsQueries && !Consumer::kHeldVInRegisters &&
                                      kSumRegisters + kCols <= 192 && !kSliced;
  static constexpr int kRoomForTerms = kSumRegisters + kCols <= 160 ? 32 : 16;

  static FLASH_EXT_DEVICE auto terms_of(const Consumer& consumer) {
    if constexpr (kReadsEarly) {
      return TermsReadEarly<kCols, kRoomForTerms>{consumer.terms()};
    } else {
      return consumer.terms();
    }
  }

  // `scores` becomes S and then P, and `gradient` dP and then dS.
  static FLASH_EXT_DEVICE void make_unrounded(Consumer& consumer, Scores& scores, Scores& gradient,
                                              KeptWeights<16, kCols>& kept) {
    consumer.wait_qk();
    auto terms = terms_of(consumer);
    if constexpr (kReadsEarly) terms.read(kOffset);
    start_scores(consumer, scores);
    consumer.wait_v();
    start_product(gradient, consumer.held_v(), consumer.streamed_v());

    if constexpr (kPlain && kSliced) {  // S travels under dP, and dP under the exponentials.
      wait_for<1>(scores);
      consumer.send(scores);
      wait_for<0>(gradient);
      consumer.release_v();
      consumer.add_received(scores);
      consumer.send(gradient);
      make_probabilities(consumer, scores, terms);
      consumer.add_received(gradient);
      softmax_gradient(gradient, scores, terms);
    } else if constexpr (kPlain) {  // The exponentials run under dP.
      wait_for<1>(scores);
      make_probabilities(consumer, scores, terms);
      if constexpr (kReadsEarly) terms.read(kDelta);
      keep_above_next_wait(consumer, scores);
      wait_for<0>(gradient);
      if constexpr (!Shared::kMakesDv) consumer.release_v();
      softmax_gradient(gradient, scores, terms);
    } else {  // This starts from dP, so only dropout's draw runs under the products.
      if (consumer.drops()) kept.draw(consumer.score_tile());
      wait_for<0>(scores);
      pin(gradient);
      if constexpr (!Shared::kMakesDv) consumer.release_v();
      consumer.send(scores);
      consumer.add_received(scores);
      consumer.send(gradient);
      consumer.add_received(gradient);
      general_gradient<!Shared::kSumsDeltas>(gradient, scores, kept, terms, consumer.score_tile(),
                                             consumer.args.params.scale.base2, Shared::slice());
    }
  }
};

}  // namespace flash_ext::attention::sm90
