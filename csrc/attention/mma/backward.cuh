// Attention backward with mma.sync, by the method of sm90/backward.cuh.
//
// A CTA holds one block of rows and streams the other side past it. Each warp owns 16 or 32 of the rows and
// sums their gradients in registers:
//
//     holding Q and dO:   dP = dO V^T     S = Q K^T                      dQ += dS K
//     holding K and V:    dP^T = V dO^T   S^T = K Q^T   dV += P^T dO     dK += dS^T Q
//
// dP comes first so that each streamed operand rests during one product, in which its buffer can be filled.
#pragma once

#include "attention/mma/exchange.cuh"
#include "attention/mma/held.cuh"
#include "attention/mma/products.cuh"
#include "attention/mma/query_gradient.cuh"
#include "attention/mma/stream.cuh"
#include "attention/mma/walk.cuh"
#include "attention/tile/delta_sums.cuh"

namespace flash_ext::attention::mma {

// Config gives Arch, kFamily, kType, kDims (of a slice), kTier, kGradients and kTiles.
template <class Config>
struct BackwardShared {
  static constexpr bool kHoldsQueries = holds_queries(Config::kGradients);
  static constexpr bool kSumsDeltas = Config::kGradients == Gradients::kDeltas;
  static constexpr bool kMakesDp = Config::kGradients != Gradients::kValue;
  static constexpr bool kMakesDqk = kMakesDp && !kSumsDeltas;
  static constexpr bool kMakesDv = makes_dv(Config::kGradients);
  static constexpr bool kSumsDq = sums_dq(Config::kGradients);

  // Summing dQ needs every warp's keys, so then V is the first to go to registers.
  static constexpr int kQk = Config::kDims.qk, kV = Config::kDims.v;
  using HeldQk = Held<Config, kQk, kSumsDq ? 0 : Config::kTiles.channels_in_registers(0, kQk)>;
  // dV alone needs no dP, and so no room for V.
  using HeldV = Held<Config, kV, kMakesDp ? Config::kTiles.channels_in_registers(kSumsDq ? 0 : 1, kV) : kV>;
  using StreamedQk = StreamedTiles<Config, Config::kDims.qk>;
  using StreamedV = StreamedTiles<Config, Config::kDims.v>;

  typename StreamedQk::Storage streamed_qk;
  typename StreamedV::Storage streamed_v;
  typename HeldQk::Storage held_qk;
  typename HeldV::Storage held_v;
  std::conditional_t<kSumsDq, QueryGradient<Config>, char> query_gradients[Config::kTiles.stages];
  std::conditional_t<kHoldsQueries, char, typename StreamedQueries<Config>::TermStorage> streamed_terms;
  PartialScores<Config> partial[1 + kMakesDp];  // S and dP
  bool any_shift;
  const float* first_terms;
  Block block;
  WarpRows<Config> rows[Config::kTiles.warps];

  // Held terms only pass through, in a buffer that is idle until the first step's barrier. A place of their
  // own would cost an A100 its second CTA.
  FLASH_EXT_DEVICE auto& held_terms() {
    using Terms = TermTile<Config::kTiles.rows()>;
    static_assert(sizeof(Terms) <= sizeof(streamed_qk[0]));
    return reinterpret_cast<Terms&>(streamed_qk[Config::kTiles.stages - 1]);
  }
};

template <class Config>
struct BackwardWarp {
  using Shared = BackwardShared<Config>;
  static constexpr int kWarpRows = Config::kTiles.warp_rows;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;
  using Scores = Fragment<kWarpRows, kCols>;
  using Rounded = PackedFragment<Config::kType, kWarpRows, kCols>;

  const BackwardArgs& args;
  Shared& shared;
  const BackwardParams& params = args.params;
  const HeadDims& dims = params.problem.dims;
  const Block& block = shared.block;
  const int slice = own_slice<Config>();
  WarpRows<Config>& rows = shared.rows[threadIdx.x / 32];

  typename Shared::HeldQk held_qk{shared.held_qk};
  typename Shared::HeldV held_v{shared.held_v};
  TermsByRow<kWarpRows / 8> held_terms;
  DeltaSums<kWarpRows / 8> delta_sums;
  Fragment<kWarpRows, Config::kDims.qk> qk_gradient;  // dQ or dK
  Fragment<kWarpRows, Config::kDims.v> v_gradient;

  FLASH_EXT_DEVICE void run() {
    const auto prepare = [&] {
      if constexpr (Shared::kSumsDq) {
        for (auto& query_gradient : shared.query_gradients) query_gradient.queries = 0;
      }
      shared.any_shift = *args.tensors.any_shift;
      shared.first_terms = args.tensors.terms.at(queries_origin(), query_head(0), 0);
    };
    if (!find_block<Config>(args.schedule, shared.block, prepare) || !is_needed()) return;
    rows.find(block, Shared::kSumsDq);
    Walk<Config> steps(args, block);
    auto stream = open(steps.source());
    load_held();
    qk_gradient.clear();
    v_gradient.clear();
    delta_sums.clear();

    while (!steps.done()) {
      const TileSource current = steps.source();
      const Tile tile = steps.tile();
      steps.advance();
      stream.wait_for_first(current, steps.source());
      if constexpr (Shared::kSumsDq) add_to_dq((stream.stage() + 1) % Config::kTiles.stages);
      if constexpr (Shared::kMakesDp) {
        step(stream, tile, current.heads_on, steps);
      } else {
        value_step(stream, tile, current.heads_on, steps);
      }
    }
    stream.close();
    if constexpr (Shared::kSumsDq) {
      __syncthreads();  // Every warp has passed on the last dS.
      add_to_dq(stream.stage());
    }

    if (Shared::kSumsDeltas && slice == 0)
      delta_sums.correct_terms(held_terms, params, args.tensors, block, held_head(), rows.first(block));
    const int split = Shared::kHoldsQueries ? kNoSplit : block.split.index;
    if constexpr (Shared::kMakesDqk) {
      store_gradient<Config::kType>(qk_gradient, params.gradient_scale,
                                    Shared::kHoldsQueries ? args.tensors.dq : args.tensors.dk, block,
                                    held_head(), rows.first(block), slice, split);
    }
    if constexpr (Shared::kMakesDv) {
      store_gradient<Config::kType>(v_gradient, kPlain ? 1.f : params.options.dropout.scale, args.tensors.dv,
                                    block, held_head(), rows.first(block), slice, split);
    }
  }

  template <class AnyStream>
  FLASH_EXT_DEVICE void step(AnyStream& stream, Tile tile, int member, const Walk<Config>& next) {
    const bool visible = rows.sees(tile);
    const auto& streamed_qk = shared.streamed_qk[stream.stage()];
    const auto& streamed_v = shared.streamed_v[stream.stage()];
    Scores gradient;  // dP, then dS
    Rounded rounded_gradient;

    if (visible) multiply<Config>(gradient, held_v, streamed_v, dims.v);

    stream.wait_for_second();
    if constexpr (!Shared::kMakesDv) stream.replace_first(next.source());
    if (visible) {
      Scores scores;  // S, then P
      KeptWeights<kWarpRows, kCols> kept;
      const bool drops = !kPlain && params.options.dropout.seed != nullptr;
      const auto terms = terms_of(stream.stage());
      multiply<Config>(scores, held_qk, streamed_qk, dims.qk);
      shared.partial[0].add_other_slice(scores, shared);
      shared.partial[1].add_other_slice(gradient, shared);
      if constexpr (kPlain) {
        apply_masks(scores, own(tile, member));
        scores_to_probabilities(scores, terms, params.scale.base2);
        softmax_gradient(gradient, scores, terms);
      } else {
        if (drops) kept.draw(own(tile, member));
        general_gradient<!Shared::kSumsDeltas>(gradient, scores, kept, terms, own(tile, member),
                                               params.scale.base2, slice);
      }
      if constexpr (Shared::kSumsDeltas) delta_sums.add(gradient);
      rounded_gradient.pack(gradient);
      if constexpr (Shared::kMakesDv) {
        Rounded rounded_probabilities;
        rounded_probabilities.pack(scores);
        if (drops) kept.apply(rounded_probabilities);
        accumulate<Config>(v_gradient, rounded_probabilities, streamed_v, dims.v);
      }
    }

    if constexpr (Shared::kSumsDq) {
      if (!visible) rounded_gradient = {};
      shared.query_gradients[stream.stage()].pass_on(
          rounded_gradient, args.tensors.dq_sums.at(queries_origin(), query_head(member), tile.col),
          block.band.cols - tile.col);
    }
    if constexpr (Shared::kMakesDv) {
      stream.wait_for_readers_of_first();
      stream.replace_first(next.source());
    }
    if (Shared::kMakesDqk && visible) accumulate<Config>(qk_gradient, rounded_gradient, streamed_qk, dims.qk);
  }

  FLASH_EXT_DEVICE void add_to_dq(int stage) {
    shared.query_gradients[stage].add(shared.held_qk, static_cast<int>(args.tensors.dq_sums.row_stride));
  }

  // dV alone, whose first operand is Q.
  template <class AnyStream>
  FLASH_EXT_DEVICE void value_step(AnyStream& stream, Tile tile, int member, const Walk<Config>& next) {
    const bool visible = rows.sees(tile);
    const int stage = stream.stage();
    Rounded probabilities;

    if (visible) {
      Scores scores;
      multiply<Config>(scores, held_qk, shared.streamed_qk[stage], dims.qk);
      shared.partial[0].add_other_slice(scores, shared);
      apply_options<Config::kTier>(scores, own(tile, member));
      scores_to_probabilities(scores, terms_of(stage), params.scale.base2);
      pack_weights<Config::kTier>(probabilities, scores, own(tile, member));
    }

    stream.wait_for_second();
    stream.replace_first(next.source());
    if (visible) accumulate<Config>(v_gradient, probabilities, shared.streamed_v[stage], dims.v);
  }

  // A launch for deltas takes only the sensitive blocks.
  FLASH_EXT_DEVICE bool is_needed() const {
    return !Shared::kSumsDeltas ||
           has_sensitive_rows<Config::kTiles.rows()>(params.problem, args.tensors, block, held_head());
  }

  // `member` counts only when queries are streamed.
  FLASH_EXT_DEVICE int query_head(int member) const {
    return block.head + (Shared::kHoldsQueries ? 0 : member);
  }
  FLASH_EXT_DEVICE int held_head() const { return Shared::kHoldsQueries ? query_head(0) : block.kv_head; }

  FLASH_EXT_DEVICE auto own(Tile tile, int member) const {
    return rows.template part_of<Shared::kHoldsQueries>(tile, params.options, args.schedule.mask, block,
                                                        query_head(member));
  }

  FLASH_EXT_DEVICE int queries_origin() const {
    return padded_origin(params.problem, block.sequence,
                         Shared::kHoldsQueries ? block.row_origin : block.col_origin);
  }

  FLASH_EXT_DEVICE auto open(const TileSource& source) const {
    const Head first{block.col_origin, Shared::kHoldsQueries ? block.kv_head : query_head(0),
                     slice * kWidestSlice};
    const typename Shared::StreamedQk qk(shared.streamed_qk, args.streamed.qk, dims.qk, first);
    const typename Shared::StreamedV v(shared.streamed_v, args.streamed.v, dims.v, first);
    if constexpr (Shared::kHoldsQueries) {
      return open_stream<Config>(v, qk, source);
    } else {
      const StreamedQueries<Config> queries(qk, shared.streamed_terms, args.tensors.terms,
                                            shared.first_terms);
      if constexpr (Shared::kMakesDp) {
        return open_stream<Config>(v, queries, source);
      } else {
        return open_stream<Config>(queries, v, source);
      }
    }
  }

  FLASH_EXT_DEVICE void load_held() {
    const Head head{block.row_origin, held_head(), slice * kWidestSlice};
    const TileSource source{0, block.first_row, block.band.rows};
    TermCopy<Config, Config::kTiles.rows()> term_copy(args.tensors.terms, shared.first_terms);
    if constexpr (Shared::kHoldsQueries) term_copy.start(shared.held_terms(), source);
    if constexpr (Shared::kMakesDp) held_v.load(args.held.v, dims.v, head, source);
    held_qk.load(args.held.qk, dims.qk, head, source);
    if constexpr (Shared::kHoldsQueries) {
      term_copy.finish(shared.held_terms());
      Config::Arch::wait_for_copies();
      __syncthreads();  // A warp's terms were copied by other warps.
      held_terms.load(shared.held_terms(), rows.in_block());
    }
  }

  FLASH_EXT_DEVICE auto terms_of(int stage) const {
    if constexpr (Shared::kHoldsQueries) {
      return held_terms;
    } else {
      return TermsByColumn<kCols>{shared.streamed_terms[stage], shared.any_shift};
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiles.threads() * Config::kTiles.slices,
                                  Config::kTiles.ctas_per_sm)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  BackwardWarp<Config>{args, shared_of_slice<Config, BackwardShared<Config>>()}.run();
}

}  // namespace flash_ext::attention::mma
