// The gradient of a bias where the main kernels cannot give it (plan/bias_plan.h). It is dS, summed over the
// axes that the bias is broadcast along. A CTA owns one tile of it, or of a copy for a share of the batch,
// and makes S and dP again for everything that adds to that tile. So the sum has a fixed order.
#include "attention/mma/arch.cuh"
#include "attention/passes/passes.h"
#include "attention/tile/score_gradient.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kTile = BiasPlan::kPassTile;
constexpr int kThreads = kTile / 16 * 32;
using Scores = Fragment<16, kTile>;

// The indices along one axis that add to a CTA's tile: its own, or all of a broadcast axis.
FLASH_EXT_DEVICE Range take_axis(unsigned& cta, int size, int64_t stride) {
  if (stride == 0) return {0, size};
  const int own = cta % size;
  cta /= size;
  return {own, own + 1};
}

// left * right^T, straight from global memory. A sum over channels takes them in any order, so each thread
// feeds the tensor cores 16 adjacent bytes of a row.
template <DType kType, class ScoreTile>
FLASH_EXT_DEVICE Scores multiply(const HalfTensor& left, const HalfTensor& right, int width,
                                 const ScoreTile& tile) {
#if __CUDA_ARCH__ >= 800
  using Arch = mma::Ampere;
  constexpr DType kOperands = kType;
#else
  using Arch = mma::Turing;
  constexpr DType kOperands = DType::kFloat16;  // bf16 is refused there long before
#endif
  const Block& block = tile.block;
  const int lane = threadIdx.x % 32;
  Scores result;
  result.clear();
  for (int first = 0; first < width; first += 32) {
    const int channel = first + lane % 4 * 8;
    const auto load = [&](const HalfTensor& tensor, int head, int row) {
      return channel < width ? *reinterpret_cast<const uint4*>(tensor.at(block.sequence, head, row) + channel)
                             : uint4{};
    };
    const uint4 upper = load(left, tile.head, tile.real_row(0)),
                lower = load(left, tile.head, tile.real_row(1));
#pragma unroll
    for (int run = 0; run < kTile / 8; ++run) {
      const uint4 key = load(right, block.kv_head, min(tile.col + run * 8 + lane / 4, block.band.cols - 1));
      Arch::template multiply_add<kOperands>(result.blocks[0][run], {upper.x, lower.x, upper.y, lower.y},
                                             key.x, key.y);
      Arch::template multiply_add<kOperands>(result.blocks[0][run], {upper.z, lower.z, upper.w, lower.w},
                                             key.z, key.w);
    }
  }
  return result;
}

template <DType kType>
FLASH_EXT_DEVICE void add_tile(Scores& total, const BackwardParams& params,
                               const HeadTensor<float>& row_terms, int batch, int head, int row, int col) {
  const Problem& problem = params.problem;
  const Options& options = params.options;
  const Range rows{row, row + 16};
  if (!problem.band.seen_by_any(rows).overlaps({col, col + kTile})) return;
  Block block{{problem.band, batch, row, batch, batch}};
  block.kv_head = head / problem.group_size();
  const Range clear = problem.has_key_range ? Range::none() : problem.band.seen_by_all(rows);
  const MaskTable no_table{};
  const ScoreTile<true> tile{{col, false}, options, no_table, block, head, row, clear};

  TermsByRow<2> terms;
  terms.load([&](RowTerm term, int r) { return row_terms.at(batch, head, term)[tile.coords().row(r)]; });
  Scores scores = multiply<kType>(params.q, params.k, problem.dims.qk, tile);
  Scores gradient = multiply<kType>(params.dout, params.v, problem.dims.v, tile);
  KeptWeights<16, kTile> kept;
  if (options.dropout.seed != nullptr) kept.draw(tile);
  general_gradient<false>(gradient, scores, kept, terms, tile, params.scale.base2);
  if (problem.block_size != 0) {
    gradient.for_each([&](float& x, int r, int c) {
      if (!options.block_mask.shows(batch, head, tile.real_row(r), tile.real_col(c))) x = 0.f;
    });
  }
  if (problem.has_dense_mask) {
    tile.with_entries<uint8_t>(gradient, options.mask,
                               [](float& x, uint8_t visible) { x = visible ? x : 0.f; });
  }
  total.for_each([&](float& x, int r, int c) { x += gradient(r, c); });
}

// A bias that is the same for every key changes only lse and the sink's weight. Summing dS would give the
// same, but for its rounding errors.
FLASH_EXT_DEVICE void add_whole_rows(Scores& total, const BackwardParams& params,
                                     const HeadTensor<float>& terms, const float* sink_shares, int batch,
                                     int head, int warp_row) {
  const Problem& problem = params.problem;
  const auto coords = FragmentCoords::of_warp(warp_row, 0);
#pragma unroll
  for (int r = 0; r < Scores::kRows; ++r) {
    const int row = coords.row(r);
    if (coords.first_col != 0 || row >= problem.seqlen_q() || terms.at(batch, head, kOffset)[row] == INFINITY)
      continue;
    if (params.dlse != nullptr) total(r, 0) += params.dlse[row_index(problem, batch, head, row)];
    if (sink_shares != nullptr) total(r, 0) -= sink_shares[sink_share_index(problem, batch, head, row)];
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2)
    bias_gradient_kernel(const __grid_constant__ BackwardParams params, HeadTensor<float> terms,
                         const float* sink_shares, float* copies, int64_t entries) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const Problem& problem = params.problem;
  const ScoreTensor& dbias = params.dbias;
  unsigned cta = blockIdx.x;
  const Range cols = take_axis(cta, ceil_div(problem.seqlen_k(), kTile), dbias.key_stride);
  const Range rows = take_axis(cta, ceil_div(problem.seqlen_q(), kTile), dbias.query_stride);
  const Range heads = take_axis(cta, problem.heads_q, dbias.head_stride);
  const Range batches = copies != nullptr ? share_of(problem.batch, blockIdx.y, gridDim.y)
                                          : take_axis(cta, problem.batch, dbias.batch_stride);
  const int warp_row = threadIdx.x / 32 * 16;

  Scores total;
  total.clear();
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int row = rows.begin; row < rows.end; ++row) {
        if (dbias.key_stride == 0) {
          add_whole_rows(total, params, terms, sink_shares, batch, head, row * kTile + warp_row);
        } else {
          add_tile<kType>(total, params, terms, batch, head, row * kTile + warp_row, cols.begin * kTile);
        }
      }
    }
  }

  __shared__ float sums[kTile][kTile + 1];
  const auto coords = FragmentCoords::of_warp(warp_row, 0);
  total.for_each([&](float& x, int r, int c) { sums[coords.row(r)][coords.col(c)] = x; });
  __syncthreads();  // Each entry of the result may need any warp's rows.
  const int height = dbias.query_stride == 0 ? 1 : kTile, width = dbias.key_stride == 0 ? 1 : kTile;
  for (int entry = threadIdx.x; entry < height * width; entry += kThreads) {
    const int query = rows.begin * kTile + entry / width, key = cols.begin * kTile + entry % width;
    if (query >= problem.seqlen_q() || key >= problem.seqlen_k()) continue;
    float sum = 0.f;
    for (int row = entry / width; row < kTile; row += height) sum += sums[row][entry % width];
    const int64_t index = batches.begin * dbias.batch_stride + heads.begin * dbias.head_stride +
                          query * dbias.query_stride + key * dbias.key_stride;
    if (copies != nullptr) {
      copies[blockIdx.y * entries + index] = sum;
    } else {
      store_element(dbias.data, index, params.options.bias.dtype, sum);
    }
  }
}

}  // namespace

Status make_bias_gradient(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const ScoreTensor& dbias = params.dbias;
  const auto ctas_along = [](int size, int64_t stride) -> unsigned { return stride == 0 ? 1 : size; };
  const unsigned ctas = ctas_along(ceil_div(problem.seqlen_k(), kTile), dbias.key_stride) *
                        ctas_along(ceil_div(problem.seqlen_q(), kTile), dbias.query_stride) *
                        ctas_along(problem.heads_q, dbias.head_stride) *
                        ctas_along(problem.batch, dbias.batch_stride);
  return with_half_type(problem.dtype, [&](auto type) {
    return launch<bias_gradient_kernel<type()>>(
        {dim3(ctas, max_of(plan.bias.copies, 1)), kThreads}, stream, params, plan.parts.in(params).terms,
        plan.parts.sink_shares.in<float>(params.workspace), plan.bias.sums.in<float>(params.workspace),
        plan.bias.entries);
  });
}

}  // namespace flash_ext::attention
