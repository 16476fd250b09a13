// Fills a BiasTable. A warp takes a block of 16 x 16 entries, and padding repeats the last real row or
// column.
#include "attention/passes/passes.h"
#include "attention/tile/fragment.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(32 * kWarps)
    arrange_bias_kernel(const __grid_constant__ Bias bias, Band band, bool rows_are_queries, int blocks) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const BiasTable& table = rows_are_queries ? bias.by_query : bias.by_key;
  const int block = blockIdx.x * kWarps + threadIdx.x / 32;
  if (block >= blocks) return;
  const int col_block = block % table.col_blocks, row_block = block / table.col_blocks % table.row_blocks;
  const int matrix = block / table.col_blocks / table.row_blocks;
  const int64_t start = matrix / table.heads * bias.batch_stride + matrix % table.heads * bias.head_stride;
  const auto coords = FragmentCoords::of_warp(16 * row_block, 16 * col_block);
  const auto entry = [&](int r, int c) {
    const int row = min(coords.row(r), band.rows - 1), col = min(coords.col(c), band.cols - 1);
    const int query = rows_are_queries ? row : col, key = rows_are_queries ? col : row;
    return load_element(bias.data, start + query * bias.query_stride + key * bias.key_stride, bias.dtype);
  };
  float4* const own =
      reinterpret_cast<float4*>(table.data + block * BiasTable::kBlockEntries) + threadIdx.x % 32;
  own[0] = {entry(0, 0), entry(0, 1), entry(1, 0), entry(1, 1)};
  own[32] = {entry(0, 2), entry(0, 3), entry(1, 2), entry(1, 3)};
}

}  // namespace

Status arrange_bias(const Params& params, bool rows_are_queries, cudaStream_t stream) {
  const Bias& bias = params.options.bias;
  const Band& band = params.problem.band;
  const int blocks = (rows_are_queries ? bias.by_query : bias.by_key).blocks();
  return launch<arrange_bias_kernel>({dim3(ceil_div(blocks, kWarps)), 32 * kWarps}, stream, bias,
                                     rows_are_queries ? band : band.transposed(), rows_are_queries, blocks);
}

}  // namespace flash_ext::attention
