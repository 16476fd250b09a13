// Attention backward for short sequences, in one launch. A CTA takes one KV head of a sequence, and its query
// heads one after another. For each, a warp first has 16 queries and then 16 keys:
//
//     P = softmax(Q K^T)    dP = dO V^T    dS = P * (dP - rowsum(P * dP))    dQ = dS K
//     dV += P^T dO          dK += dS^T Q
//
// A warp sees whole rows, so delta is exact and nothing that forward saved is read.
#pragma once

#include "attention/mma/short_tile.cuh"
#include "attention/tile/bias_gradient.cuh"

namespace flash_ext::attention::mma {

template <class Config>
struct ShortBackwardShared {
  static constexpr int kLength = Config::kTiles.cols;
  using ScoresTile = SharedTile<kLength, max_of(kLength, 32)>;

  ShortOperand<Config> q, k, v, dout;
  ScoresTile p, ds;
  Block block;  // There are no registers for it.
  // Each thread's own sums of dS over the CTA's sequences. Only a launch that keeps them has the memory.
  float bias_sums[2][kLength / 4][Config::kTiles.threads()];

  static constexpr int bytes(bool sums_bias) {
    return sizeof(ShortBackwardShared) - (sums_bias ? 0 : sizeof(bias_sums));
  }
};

template <class Config>
struct ShortBackward {
  using Shared = ShortBackwardShared<Config>;
  using Head = ShortHead<Config>;
  using Scores = typename Head::Scores;
  using Rounded = PackedFragment<Config::kType, 16, Head::kLength>;
  using Gradient = Fragment<16, Config::kWidth>;

  const BackwardParams& params;
  Shared& shared;
  const BlockPlace* const listed;
  const bool sums_bias;
  float* const sink_shares;
  const Problem& problem = params.problem;

  FLASH_EXT_DEVICE void run() {
    const int kv_head = blockIdx.x % problem.heads_kv, first = blockIdx.x / problem.heads_kv;
    if (sums_bias) for_each_bias_sum([](float& sum, int, int) { sum = 0.f; });
    wait_for_earlier_kernels();
    for (int sequence = first; sequence < problem.sequences; sequence += gridDim.x / problem.heads_kv) {
      if (sequence > first) __syncthreads();  // The next block waits for every reader of this one.
      if (threadIdx.x == 0) static_cast<BlockPlace&>(shared.block) = place_of(sequence, problem, listed);
      __syncthreads();  // Everyone waits for that thread.
      if (shared.block.band.rows > 0) run_sequence(kv_head);
    }
    if (!sums_bias) return;
    Scores sums;
    for_each_bias_sum([&](float& sum, int r, int c) { sums(r, c) = sum; });
    store_bias_gradient(sums, Head{params, shared.block, kv_head, kv_head}.tile());
  }

  FLASH_EXT_DEVICE void run_sequence(int kv_head) {
    const int group = problem.group_size();
    Head head{params, shared.block, kv_head * group, kv_head};
    head.load_by_key(shared.k, params.k, problem.dims.qk);
    head.load_by_key(shared.v, params.v, problem.dims.v);
    Gradient dk, dv;
    dk.clear(), dv.clear();
    for (int member = 0; member < group; ++member, ++head.head) {
      head.load_by_query(shared.q, params.q, problem.dims.qk);
      head.load_by_query(shared.dout, params.dout, problem.dims.v);
      Config::Arch::wait_for_copies();
      __syncthreads();  // Every warp waits for the others' copies,
      as_queries(head);
      __syncthreads();  // for their rows of P and dS,
      add_transposed_product(dv, shared.p, shared.dout, head, problem.dims.v);
      add_transposed_product(dk, shared.ds, shared.q, head, problem.dims.qk);
      __syncthreads();  // and for their reads, before the next copies start.
    }
    const auto keys = [&](int width) {
      return Destination{head.block.col_origin, kv_head, head.warp_row, head.block.band.cols, width};
    };
    store(dk, params.gradient_scale, params.dk, keys(problem.dims.qk));
    store(dv, params.options.dropout.scale, params.dv, keys(problem.dims.v));
  }

  FLASH_EXT_DEVICE void as_queries(const Head& head) {
    const Options& options = params.options;
    const bool drops = options.dropout.seed != nullptr;
    Scores p, ds;
    float sink_weights[2];
    make_probabilities(p, sink_weights, head);
    head.multiply(ds, shared.dout, shared.v, problem.dims.v);
    KeptWeights<16, Head::kLength> kept;
    if (drops) kept.draw(head.tile()), kept.apply(ds);
    softmax_gradient(ds, p, sink_weights, head);

    Rounded rounded;
    rounded.pack(p);
    if (drops) kept.apply(rounded);
    shared.p.write(rounded, head.warp_row);

    if (sums_bias) {
      for_each_bias_sum([&](float& sum, int r, int c) { sum += ds(r, c); });
    } else if (options.bias_gradient.data != nullptr) {
      store_bias_gradient(ds, head.tile());
    }
    if (options.cap_factor != 0.f) through_cap(ds, head);
    rounded.pack(ds);
    shared.ds.write(rounded, head.warp_row);

    Gradient dq;
    dq.clear();
    accumulate<Config>(dq, rounded, shared.k, problem.dims.qk);
    store(dq, params.gradient_scale, params.dq,
          {head.block.row_origin, head.head, head.warp_row, head.block.band.rows, problem.dims.qk});
  }

  FLASH_EXT_DEVICE void make_probabilities(Scores& p, float (&sink_weights)[2], const Head& head) {
    OnlineSoftmax<2> softmax;
    head.make_weights(p, softmax, shared.q, shared.k);
    for (float& sum : softmax.sum) sum = sum_across_row(sum);
    auto factors = softmax.normalizers();
    const float sink = sink_score(sink_of(params, head.block.sequence, head.head), params.scale);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      softmax.add_sink(r, sink, params.scale.base2, factors);
      sink_weights[r] = sink == -INFINITY ? 0.f
                                          : shrink(sink, softmax.max[r], params.scale.base2) *
                                                fast_reciprocal(softmax.sum[r]);
    }
    factors.apply(p);
  }

  // Turns dP into dS. A sink has no value, so its dP is 0.
  FLASH_EXT_DEVICE void softmax_gradient(Scores& gradient, const Scores& p, const float (&sink_weights)[2],
                                         const Head& head) const {
    float deltas[2] = {};
    gradient.for_each([&](float& x, int r, int c) {
      x *= params.options.dropout.scale;
      deltas[r] = fmaf(p(r, c), x, deltas[r]);
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      deltas[r] = sum_across_row(deltas[r]);
      const int origin = head.block.row_origin, query = head.tile().row(r);
      if (query >= head.block.band.rows) continue;
      if (params.dlse != nullptr) deltas[r] -= params.dlse[row_index(problem, origin, head.head, query)];
      const float share = sink_weights[r] == 0.f ? 0.f : -sink_weights[r] * deltas[r];
      if (sink_shares != nullptr && threadIdx.x % 4 == 0)
        sink_shares[sink_share_index(problem, origin, head.head, query)] = share;
    }
    // A hidden key gets nothing, even from a row whose gradient is not finite.
    gradient.for_each([&](float& x, int r, int c) { x = p(r, c) == 0.f ? 0.f : p(r, c) * (x - deltas[r]); });
  }

  // Making the scores again is cheaper than the registers that would keep them.
  FLASH_EXT_DEVICE void through_cap(Scores& gradient, const Head& head) const {
    Scores capped;
    head.multiply(capped, shared.q, shared.k, problem.dims.qk);
    cap_scores(capped, params.options.cap_factor);
    gradient.for_each([&](float& x, int r, int c) { x *= fmaf(-capped(r, c), capped(r, c), 1.f); });
  }

  // sums += this warp's 16 rows of left^T * right
  static FLASH_EXT_DEVICE void add_transposed_product(Gradient& sums, const typename Shared::ScoresTile& left,
                                                      const ShortOperand<Config>& right, const Head& head,
                                                      int width) {
    Rounded transposed;
#pragma unroll
    for (int query = 0; query < Head::kLength; query += 16)
      left.read_left_by_cols(transposed.blocks[0][query / 16], query, 0, head.warp_row);
    accumulate<Config>(sums, transposed, right, width);
  }

  static FLASH_EXT_DEVICE void store(Gradient& values, float factor, const HalfTensor& tensor,
                                     const Destination& to) {
    values.for_each([&](float& x, int, int) { x *= factor; });
    store_rounded<Config::kType>(values, tensor, to);
  }

  template <class Visit>
  FLASH_EXT_DEVICE void for_each_bias_sum(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Head::kLength / 2; ++i)
      visit(shared.bias_sums[i % 2][i / 2][threadIdx.x], i % 2, i / 2);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiles.threads(), Config::kTiles.ctas_per_sm)
    short_backward_kernel(const __grid_constant__ BackwardParams params, const BlockPlace* listed,
                          bool sums_bias, float* sink_shares) {
  ShortBackward<Config>{params, shared_memory<Config, ShortBackwardShared<Config>>(), listed, sums_bias,
                        sink_shares}
      .run();
}

}  // namespace flash_ext::attention::mma
