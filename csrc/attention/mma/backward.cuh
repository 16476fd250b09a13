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

#include "attention/mma/cta.cuh"
#include "attention/mma/held.cuh"
#include "attention/mma/products.cuh"
#include "attention/mma/stream.cuh"
#include "attention/plan/tiles.h"
#include "common/launch.cuh"

namespace flash_ext::attention::mma {

// A side's two operands are named by their width: `qk` is Q or K, and `v` is dO or V.
struct Side {
  HalfTensor qk, v;
};

struct BackwardArgs {
  Side held, streamed, gradients;
  HeadTensor<float> qk_partials, v_partials;  // take the gradients when several CTAs each make a share
  HeadTensor<float> terms;
  Band band;  // rows are the held side
  HeadDims dims;
  WorkOrder order;
  Scale scale;
  int batch;
  int group_size;
};

// Config gives Arch, kFamily, kType, kDims, kGradients and kTiles.
template <class Config>
struct BackwardShared {
  static constexpr bool kHoldsQueries = Config::kGradients == Gradients::kQuery;
  static constexpr bool kMakesDqk = Config::kGradients != Gradients::kValue;
  static constexpr bool kMakesDv = !kHoldsQueries && Config::kGradients != Gradients::kKey;

  using HeldQk = Held<Config, Config::kDims.qk, (Config::kTiles.held_in_registers > 0)>;
  // dV alone needs no dP, and so no room for V.
  using HeldV = Held<Config, Config::kDims.v, (Config::kTiles.held_in_registers > 1) || !kMakesDqk>;
  using StreamedQk = StreamedTiles<Config, Config::kDims.qk>;
  using StreamedV = StreamedTiles<Config, Config::kDims.v>;

  typename StreamedQk::Storage streamed_qk;
  typename StreamedV::Storage streamed_v;
  typename HeldQk::Storage held_qk;
  typename HeldV::Storage held_v;
  std::conditional_t<kHoldsQueries, char, typename StreamedQueries<Config>::TermStorage> streamed_terms;

  // Held terms only pass through, in a buffer that is idle until the first step's barrier. A place of their
  // own would cost an A100 its second CTA.
  FLASH_EXT_DEVICE auto& held_terms() {
    using Terms = TermTile<Config::kTiles.rows()>;
    static_assert(sizeof(Terms) <= sizeof(streamed_qk[0]));
    return reinterpret_cast<Terms&>(streamed_qk[Config::kTiles.stages - 1]);
  }
};

// A CTA's way through the streamed side: its tiles from last to first and, when they are queries, the heads
// of the group within each tile. The splits of a key block each take a share of those steps.
template <class Config>
class Steps {
 public:
  FLASH_EXT_DEVICE Steps(const BackwardArgs& args, const WorkItem& item)
      : rows_(args.band.cols), heads_(kHoldsQueries ? 1 : args.group_size) {
    constexpr int kBlockRows = Config::kTiles.rows();
    const TileSpan span = args.band.tiles_for({item.first_row, item.first_row + kBlockRows}, kCols);
    const Range share =
        kHoldsQueries ? Range{0, span.count} : share_of(span.count * heads_, item.member, args.order.members);
    left_ = share.end - share.begin;
    col_ = span.origin + (span.count - 1 - share.begin / heads_) * kCols;
    member_ = share.begin % heads_;
  }

  FLASH_EXT_DEVICE bool done() const { return left_ <= 0; }
  FLASH_EXT_DEVICE TileSource source() const { return {member_, col_, done() ? 0 : rows_}; }

  FLASH_EXT_DEVICE void advance() {
    --left_;
    if (kHoldsQueries || ++member_ == heads_) {
      member_ = 0;
      col_ -= kCols;
    }
  }

 private:
  static constexpr bool kHoldsQueries = BackwardShared<Config>::kHoldsQueries;
  static constexpr int kCols = Config::kTiles.cols;

  int rows_, heads_;
  int left_, col_, member_;
};

template <class Config>
struct BackwardWarp {
  using Shared = BackwardShared<Config>;
  static constexpr int kWarpRows = Config::kTiles.warp_rows;
  static constexpr int kCols = Config::kTiles.cols;
  using Scores = Fragment<kWarpRows, kCols>;
  using Rounded = PackedFragment<Config::kType, kWarpRows, kCols>;

  const BackwardArgs& args;
  Shared& shared;
  const WorkItem item = args.order[blockIdx.x];
  const WarpRows<Config> rows{args.band, item.first_row};

  typename Shared::HeldQk held_qk{shared.held_qk};
  typename Shared::HeldV held_v{shared.held_v};
  TermsByRow<kWarpRows / 8> held_terms;
  Fragment<kWarpRows, Config::kDims.qk> qk_gradient;  // dQ or dK
  Fragment<kWarpRows, Config::kDims.v> v_gradient;

  FLASH_EXT_DEVICE void run() {
    Steps<Config> steps(args, item);
    wait_for_earlier_kernels();
    auto stream = open(steps.source());
    load_held();
    qk_gradient.clear();
    v_gradient.clear();

    while (!steps.done()) {
      const TileSource current = steps.source();
      steps.advance();
      stream.wait_for_first(current, steps.source());
      if constexpr (Shared::kMakesDqk) {
        step(stream, current.first_row, steps.source());
      } else {
        value_step(stream, current.first_row, steps.source());
      }
    }
    stream.close();

    if constexpr (Shared::kMakesDqk) {
      qk_gradient.for_each([&](float& x, int, int) { x *= args.scale.natural; });
      store(qk_gradient, args.gradients.qk, args.qk_partials, args.dims.qk);
    }
    if constexpr (Shared::kMakesDv) store(v_gradient, args.gradients.v, args.v_partials, args.dims.v);
  }

  template <class AnyStream>
  FLASH_EXT_DEVICE void step(AnyStream& stream, int col, const TileSource& next) {
    const bool visible = rows.sees_tile(col);
    const auto& streamed_qk = shared.streamed_qk[stream.stage()];
    const auto& streamed_v = shared.streamed_v[stream.stage()];
    Scores gradient;  // dP, then dS
    Rounded rounded_gradient;

    if (visible) multiply<Config>(gradient, held_v, streamed_v, args.dims.v);

    stream.wait_for_second();
    if constexpr (!Shared::kMakesDv) stream.replace_first(next);
    if (visible) {
      const auto terms = terms_of(stream.stage());
      const Scores probabilities = probabilities_of(streamed_qk, terms, col);
      softmax_gradient(gradient, probabilities, terms);
      rounded_gradient.pack(gradient);
      if constexpr (Shared::kMakesDv) {
        Rounded rounded_probabilities;
        rounded_probabilities.pack(probabilities);
        accumulate<Config>(v_gradient, rounded_probabilities, streamed_v, args.dims.v);
      }
    }

    if constexpr (Shared::kMakesDv) {
      stream.wait_for_readers_of_first();
      stream.replace_first(next);
    }
    if (visible) accumulate<Config>(qk_gradient, rounded_gradient, streamed_qk, args.dims.qk);
  }

  // dV alone, whose first operand is Q.
  template <class AnyStream>
  FLASH_EXT_DEVICE void value_step(AnyStream& stream, int col, const TileSource& next) {
    const bool visible = rows.sees_tile(col);
    const int stage = stream.stage();
    Rounded probabilities;

    if (visible) probabilities.pack(probabilities_of(shared.streamed_qk[stage], terms_of(stage), col));

    stream.wait_for_second();
    stream.replace_first(next);
    if (visible) accumulate<Config>(v_gradient, probabilities, shared.streamed_v[stage], args.dims.v);
  }

  template <class Tile, class Terms>
  FLASH_EXT_DEVICE Scores probabilities_of(const Tile& streamed_qk, const Terms& terms, int col) const {
    Scores scores;
    multiply<Config>(scores, held_qk, streamed_qk, args.dims.qk);
    rows.mask(scores, col);
    scores_to_probabilities(scores, terms, args.scale.base2);
    return scores;
  }

  FLASH_EXT_DEVICE int head_of(const WorkItem& own) const {
    return Shared::kHoldsQueries ? own.kv_head * args.group_size + own.member : own.kv_head;
  }

  FLASH_EXT_DEVICE auto open(const TileSource& source) const {
    const Head first{item.batch, Shared::kHoldsQueries ? item.kv_head : item.kv_head * args.group_size};
    const typename Shared::StreamedQk qk(shared.streamed_qk, args.streamed.qk, args.dims.qk, first);
    const typename Shared::StreamedV v(shared.streamed_v, args.streamed.v, args.dims.v, first);
    if constexpr (Shared::kHoldsQueries) {
      return open_stream<Config>(v, qk, source);
    } else if constexpr (Shared::kMakesDqk) {
      return open_stream<Config>(v, StreamedQueries<Config>(qk, shared.streamed_terms, args.terms, first),
                                 source);
    } else {
      return open_stream<Config>(StreamedQueries<Config>(qk, shared.streamed_terms, args.terms, first), v,
                                 source);
    }
  }

  FLASH_EXT_DEVICE void load_held() {
    const Head own{item.batch, head_of(item)};
    const TileSource source{0, item.first_row, args.band.rows};
    TermCopy<Config, Config::kTiles.rows()> term_copy(args.terms, own);
    if constexpr (Shared::kHoldsQueries) term_copy.start(shared.held_terms(), source);
    if constexpr (Shared::kMakesDqk) held_v.load(args.held.v, args.dims.v, own, source);
    held_qk.load(args.held.qk, args.dims.qk, own, source);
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
      return TermsByColumn<kCols>(shared.streamed_terms[stage]);
    }
  }

  template <int kWidth>
  FLASH_EXT_DEVICE void store(const Fragment<kWarpRows, kWidth>& values, const HalfTensor& rounded,
                              const HeadTensor<float>& partials, int width) const {
    const WorkItem own = find_item_again(args.order);
    const int split = Shared::kHoldsQueries ? 0 : own.member;
    const Destination to{split * args.batch + own.batch, head_of(own), rows.first(), args.band.rows, width};
    if (Shared::kHoldsQueries || args.order.members == 1) {
      store_rounded<Config::kType>(values, rounded, to);
    } else {
      store_exact(values, partials, to);
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiles.threads(), Config::kTiles.ctas_per_sm)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  BackwardWarp<Config>{args, shared_memory<Config, BackwardShared<Config>>()}.run();
}

}  // namespace flash_ext::attention::mma
