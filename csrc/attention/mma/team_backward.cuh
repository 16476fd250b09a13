// All three gradients in one launch, for heads at which a warp has no room for 32 keys of both dK and dV.
// With fewer keys it would read so much shared memory for each product that the tensor cores wait.
//
// So a CTA has two teams of warps, which hold the same keys and sum one gradient each. A step has two halves,
// with a barrier after each. The key team is half a step behind, so one team's work on single scores runs
// under the other's products:
//
//                   value team                     key team
//     first half    S^T = K Q^T, and P from it     the last step's dQ (low channels), and its dK += dS^T Q
//     second half   the last step's dQ (the rest)  dP^T = V dO^T
//                   dV += P^T dO                   dS from dP and P
//
// P and dS pass through shared memory. Q has two buffers, and loads in second halves. dO rests in first
// halves, so one buffer serves. dS has room for only one too, which takes a third barrier.
#pragma once

#include "attention/mma/held.cuh"
#include "attention/mma/query_gradient.cuh"
#include "attention/mma/stream.cuh"
#include "attention/mma/walk.cuh"

namespace flash_ext::attention::mma {

enum Team { kKeyTeam, kValueTeam, kTeams };  // by threadIdx.y

// P in fp32, since dS is made from it. Each lane's part of a 16 x 8 block lies where the same lane of any
// warp finds it.
template <DType kType, int kKeys, int kCols>
class SharedProbabilities {
 public:
  template <int kHeight, int kWidth>
  FLASH_EXT_DEVICE void write(const Fragment<kHeight, kWidth>& part, int first_key, int first_col) {
    for_each_block<kHeight, kWidth>([&](int row, int col) {
      const auto [a, b, c, d] = part.blocks[row][col];
      blocks_[first_key / 16 + row][first_col / 8 + col][threadIdx.x % 32] = {a, b, c, d};
    });
  }

  template <int kHeight, int kWidth>
  FLASH_EXT_DEVICE void read(Fragment<kHeight, kWidth>& part, int first_key, int first_col) const {
    for_each_block<kHeight, kWidth>([&](int row, int col) {
      const float4 block = blocks_[first_key / 16 + row][first_col / 8 + col][threadIdx.x % 32];
      auto& [a, b, c, d] = part.blocks[row][col];
      a = block.x, b = block.y, c = block.z, d = block.w;
    });
  }

  // Rounded, as a left operand.
  FLASH_EXT_DEVICE void read_left(Operand& block, int warp_row, int row, int col) const {
    Fragment<16, 16> exact;
    read(exact, warp_row + row, col);
#pragma unroll
    for (int word = 0; word < 4; ++word)
      block[word] = pack_pair<kType>(exact(word % 2, word / 2 * 2), exact(word % 2, word / 2 * 2 + 1));
  }

 private:
  template <int kHeight, int kWidth, class Visit>
  static FLASH_EXT_DEVICE void for_each_block(Visit visit) {
#pragma unroll
    for (int row = 0; row < kHeight / 16; ++row) {
#pragma unroll
      for (int col = 0; col < kWidth / 8; ++col) visit(row, col);
    }
  }

  float4 blocks_[kKeys / 16][kCols / 8][32];
};

template <class Config>
struct TeamShared {
  static_assert(std::is_same_v<typename Config::Arch, Ampere> && Config::kTiles.stages == 2);
  static constexpr int kCols = Config::kTiles.cols, kQk = Config::kDims.qk, kV = Config::kDims.v;
  // Warps that share keys divide the queries or the channels, so that each read feeds two products or more.
  static constexpr int kAcross = 32 / Config::kTiles.warp_rows;
  using Rows = WarpRows<Config, kAcross>;

  using Dq = QueryGradient<Config, Layout::kStrips>;
  using Probabilities = SharedProbabilities<Config::kType, Config::kTiles.rows(), kCols>;
  using HeldV = Held<Config, kV, Config::kTiles.channels_in_registers(0, kV), Layout::kStrips>;
  // Of dQ, the key team's. It may hold part of V, and then has no registers for more.
  static constexpr int kLowChannels = 64;

  typename StreamedTiles<Config, kQk>::Storage q;
  SharedTile<kCols, kV> dout;
  typename Dq::Keys k;
  Dq dq;
  Probabilities probabilities;
  typename StreamedQueries<Config>::TermStorage terms;
  typename HeldV::Storage v;
  bool any_shift;
  const float* first_terms;
  Block blocks[kTeams];  // the same, but each team finds its own
  Rows rows[Config::kTiles.warps];
};

// The teams meet from loops of their own, which __syncthreads does not allow.
FLASH_EXT_DEVICE void meet_other_team() { asm volatile("barrier.sync 0;" ::: "memory"); }

FLASH_EXT_DEVICE void end_half() {
  Ampere::wait_for_copies();
  meet_other_team();
}

// P or dS as a left operand. A warp that shares its keys made only some of their weights, and reads them all.
template <class Shared, class Own, class All>
FLASH_EXT_DEVICE auto weights_of_keys(const Own& own, const All& all) {
  if constexpr (Shared::kAcross == 1) {
    return InRegisters<Own>{own};
  } else {
    return RowsOf<All>{all, Shared::Rows::in_block()};
  }
}

template <class Config>
FLASH_EXT_DEVICE void run_value_team(const BackwardArgs& args, TeamShared<Config>& shared) {
  using Shared = TeamShared<Config>;
  using Rows = typename Shared::Rows;
  constexpr int kOwnCols = Shared::kCols / Shared::kAcross;
  const BackwardParams& params = args.params;
  const HeadDims& dims = params.problem.dims;
  const Block& block = shared.blocks[kValueTeam];
  const int first_key = Rows::in_block(), first_col = Rows::place_across() * kOwnCols;
  const auto add_to_dq = [&] { shared.dq.template add<Shared::kLowChannels>(shared.k, dims.qk); };

  Rows& rows = shared.rows[threadIdx.x / 32];
  rows.find(block, true);
  Walk<Config> steps(args, block);
  StreamedQueries<Config> queries({shared.q, args.streamed.qk, dims.qk, {block.col_origin, block.head}},
                                  shared.terms, args.tensors.terms, shared.first_terms);
  queries.start(0, steps.source());
  Held<Config, Shared::kQk, 0, Layout::kStrips>(shared.k).load(
      args.held.qk, dims.qk, {block.row_origin, block.kv_head}, {0, block.first_row, block.band.rows});
  Fragment<Rows::kHeight, Shared::kV / Shared::kAcross> dv;
  dv.clear();
  end_half();

  for (int stage = 0; !steps.done(); stage ^= 1) {
    const Tile tile{steps.tile().col + first_col, false};
    steps.advance();
    Fragment<Rows::kHeight, kOwnCols> scores;  // S, then P
    multiply<Config>(scores, RowsOf<decltype(shared.k)>{shared.k, first_key}, shared.q[stage], dims.qk,
                     first_col);
    apply_masks(scores,
                rows.template part_of<false>(tile, params.options, args.schedule.mask, block, block.head));
    TermsByColumn<Shared::kCols> terms{shared.terms[stage], shared.any_shift};
    terms.first_pair += first_col / 2;
    scores_to_probabilities(scores, terms, params.scale.base2);
    shared.probabilities.write(scores, first_key, first_col);
    PackedFragment<Config::kType, Rows::kHeight, kOwnCols> rounded;
    rounded.pack(scores);
    end_half();

    queries.start(stage ^ 1, steps.source());
    add_to_dq();
    // The key team takes about as long to come to the barrier as dQ and the start of dV do.
    const auto weights = weights_of_keys<Shared>(rounded, shared.probabilities);
    accumulate_part<Config, 0, 16>(dv, weights, shared.dout, Rows::place_across());
    meet_other_team();  // It may now overwrite dS.
    accumulate_part<Config, 16, Shared::kCols>(dv, weights, shared.dout, Rows::place_across());
    end_half();
  }

  add_to_dq();
  store_gradient<Config::kType>(dv, 1.f, args.tensors.dv, block, block.kv_head, Rows::first(block),
                                Rows::place_across(), block.split.index);
}

template <class Config>
FLASH_EXT_DEVICE void run_key_team(const BackwardArgs& args, TeamShared<Config>& shared) {
  using Shared = TeamShared<Config>;
  using Rows = typename Shared::Rows;
  constexpr int kCols = Shared::kCols;
  // Warps do not share the keys of dP, since each would need registers for their V.
  constexpr int kOwnKeys = Config::kTiles.warp_rows;
  const BackwardParams& params = args.params;
  const HeadDims& dims = params.problem.dims;
  const Block& block = shared.blocks[kKeyTeam];

  Walk<Config> steps(args, block);
  TileCopy<Config, decltype(shared.dout)> dout(args.streamed.v, dims.v, {block.col_origin, block.head});
  dout.start(shared.dout, steps.source());
  typename Shared::HeldV v(shared.v);
  v.load(args.held.v, dims.v, {block.row_origin, block.kv_head}, {0, block.first_row, block.band.rows});
  Fragment<Rows::kHeight, Shared::kQk / Shared::kAcross> dk;
  dk.clear();
  end_half();

  for (int stage = 0; !steps.done(); stage ^= 1) {
    end_half();

    Fragment<kOwnKeys, kCols> gradient, probabilities;  // dP, then dS
    multiply<Config>(gradient, v, shared.dout, dims.v);
    shared.probabilities.read(probabilities, WarpRows<Config>::in_block(), 0);
    softmax_gradient(gradient, probabilities, TermsByColumn<kCols>{shared.terms[stage], false});
    PackedFragment<Config::kType, kOwnKeys, kCols> rounded;
    rounded.pack(gradient);
    meet_other_team();  // It has read the last dS.
    const TileSource current = steps.source();
    const int origin = padded_origin(params.problem, block.sequence, block.col_origin);
    shared.dq.pass_on(rounded,
                      args.tensors.dq_sums.at(origin, block.head + current.heads_on, current.first_row),
                      block.band.cols - current.first_row);
    end_half();

    steps.advance();
    dout.start(shared.dout, steps.source());
    shared.dq.template add<0, Shared::kLowChannels>(shared.k, dims.qk);
    accumulate_part<Config, 0, kCols>(dk, weights_of_keys<Shared>(rounded, shared.dq.score_gradient),
                                      shared.q[stage], Rows::place_across());
  }

  Config::Arch::wait_for_copies();  // The last step started a tile of zeros.
  store_gradient<Config::kType>(dk, params.gradient_scale, args.tensors.dk, block, block.kv_head,
                                Rows::first(block), Rows::place_across(), block.split.index);
}

template <class Config>
__global__ void __launch_bounds__(kTeams* Config::kTiles.threads(), Config::kTiles.ctas_per_sm)
    team_backward_kernel(const __grid_constant__ BackwardArgs args) {
  auto& shared = shared_memory<Config, TeamShared<Config>>();
  // Only after a vote does ptxas know that a warp does not divide here.
  const Team team = __any_sync(kWholeWarp, threadIdx.y == kValueTeam) ? kValueTeam : kKeyTeam;
  const auto prepare = [&] {
    if (team != kValueTeam) return;
    const Block& block = shared.blocks[kValueTeam];
    shared.dq.queries = 0;
    shared.any_shift = *args.tensors.any_shift;
    shared.first_terms = args.tensors.terms.at(
        padded_origin(args.params.problem, block.sequence, block.col_origin), block.head, 0);
  };
  if (!find_block<Config>(args.schedule, shared.blocks[team], prepare)) return;
  team == kKeyTeam ? run_key_team<Config>(args, shared) : run_value_team<Config>(args, shared);
}

}  // namespace flash_ext::attention::mma
