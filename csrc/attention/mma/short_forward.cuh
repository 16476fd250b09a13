// Attention forward for short sequences. A CTA takes one head of one sequence, in a single step.
#pragma once

#include "attention/mma/short_tile.cuh"
#include "attention/tile/forward_results.cuh"

namespace flash_ext::attention::mma {

template <class Config>
struct ShortForwardShared {
  ShortOperand<Config> q, k, v;
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiles.threads(), Config::kTiles.ctas_per_sm)
    short_forward_kernel(const __grid_constant__ ForwardParams params, const BlockPlace* listed) {
  auto& shared = shared_memory<Config, ShortForwardShared<Config>>();
  const Problem& problem = params.problem;
  const int sequence = blockIdx.x / problem.heads_q, query_head = blockIdx.x % problem.heads_q;
  wait_for_earlier_kernels();
  Block block{place_of(sequence, problem, listed)};
  if (block.band.rows == 0) return;
  block.head = query_head;
  const ShortHead<Config> head{params, block, query_head, query_head / problem.group_size()};
  head.load_by_query(shared.q, params.q, problem.dims.qk);
  head.load_by_key(shared.k, params.k, problem.dims.qk);
  head.load_by_key(shared.v, params.v, problem.dims.v);
  Config::Arch::wait_for_copies();
  __syncthreads();  // Every warp waits for the others' copies.
  if (head.warp_row >= head.block.band.rows) return;

  typename ShortHead<Config>::Scores weights;
  OnlineSoftmax<2> softmax;
  head.make_weights(weights, softmax, shared.q, shared.k);
  PackedFragment<Config::kType, 16, Config::kTiles.cols> rounded;
  pack_weights<Tier::kGeneral>(rounded, weights, head.tile());
  Fragment<16, Config::kWidth> out;
  out.clear();
  accumulate<Config>(out, rounded, shared.v, problem.dims.v);
  store_forward_results<Config::kType, false>(out, softmax, params, head.block, {}, head.warp_row, 0);
}

}  // namespace flash_ext::attention::mma
