// Fills a BiasTable. Padding repeats the last real row or column.
#include "attention/passes/bias_table_walk.cuh"
#include "attention/passes/passes.h"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kWarps = TableBlock::kWarps;

__global__ void __launch_bounds__(32 * kWarps)
    arrange_bias_kernel(const __grid_constant__ Bias bias, Band band, bool rows_are_queries) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const TableBlock block{rows_are_queries ? bias.by_query : bias.by_key};
  if (!block.exists()) return;
  const int64_t start = block.start_in(bias);
  const auto entry = [&](int r, int c) {
    const int row = min(block.coords.row(r), band.rows - 1), col = min(block.coords.col(c), band.cols - 1);
    const int query = rows_are_queries ? row : col, key = rows_are_queries ? col : row;
    return load_element(bias.data, start + query * bias.query_stride + key * bias.key_stride, bias.dtype);
  };
  const float4 first{entry(0, 0), entry(0, 1), entry(1, 0), entry(1, 1)};
  block.own(block.table.data, 1) = {entry(0, 2), entry(0, 3), entry(1, 2), entry(1, 3)};
  block.own(block.table.data, 0) = first;
}

}  // namespace

Status arrange_bias(const Params& params, bool rows_are_queries, cudaStream_t stream) {
  const Bias& bias = params.options.bias;
  const Band& band = params.problem.band;
  const int blocks = (rows_are_queries ? bias.by_query : bias.by_key).blocks();
  return launch<arrange_bias_kernel>({dim3(ceil_div(blocks, kWarps)), 32 * kWarps}, stream, bias,
                                     rows_are_queries ? band : band.transposed(), rows_are_queries);
}

}  // namespace flash_ext::attention
