#include "attention/sm90/tensor_map.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <string>
#include <utility>

namespace flash_ext::attention::sm90 {
namespace {

// Looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

struct Extents {
  int batch;
  int heads;
  int rows;
  int cols;
};

// The fifth axis moves every address back by kMaxLength times `back_step` elements.
template <class Element>
Status encode(CUtensorMap& map, const HeadTensor<Element>& tensor, Extents extents, int64_t back_step,
              Box box, CUtensorMapDataType type, CUtensorMapSwizzle swizzle) {
  static const auto encoder = find_encoder();
  if (encoder == nullptr) return Status::error("the CUDA driver has no cuTensorMapEncodeTiled; update it");

  const auto size = [](int extent) { return static_cast<cuuint64_t>(extent); };
  const auto bytes = [](int64_t stride) { return static_cast<cuuint64_t>(stride) * sizeof(Element); };
  constexpr cuuint64_t kFullTurn = (cuuint64_t{1} << 63) / kWrapIndex * 2;
  const cuuint64_t wrap_stride =
      back_step == 0 ? 0 : kFullTurn - bytes(back_step) * (kMaxLength / kWrapIndex);
  cuuint64_t sizes[] = {size(extents.cols), size(extents.rows), size(extents.heads), size(extents.batch),
                        size(kWrapIndex + 1)};
  cuuint64_t strides[] = {bytes(tensor.row_stride), bytes(tensor.head_stride), bytes(tensor.batch_stride),
                          wrap_stride};
  cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.cols), static_cast<cuuint32_t>(box.rows),
                            static_cast<cuuint32_t>(box.heads), 1, 1};
  if (box.heads > 1) {  // See PairedAxis.
    std::swap(sizes[1], sizes[2]);
    std::swap(strides[0], strides[1]);
    std::swap(box_sizes[1], box_sizes[2]);
  }
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encoder(&map, type, 5, tensor.data, sizes, strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Status::error("describing a tensor for TMA failed with driver error " + std::to_string(result));
}

Status encode_halves(CUtensorMap& map, const HalfTensor& tensor, Extents extents, int64_t back_step,
                     Box box) {
  return encode(map, tensor, extents, back_step, box, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                box.cols == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

}  // namespace

Status describe(CUtensorMap& map, const HalfTensor& tensor, const Problem& problem, int rows, int heads,
                int width, Box box) {
  const Extents extents{problem.packed ? rows + 1 : problem.batch, heads, row_axis(problem, rows).rows,
                        width};
  return encode_halves(map, tensor, extents, problem.packed ? tensor.row_stride : 0, box);
}

Status describe_cache(CUtensorMap& map, const HalfTensor& tensor, int pages, int page_size, int heads,
                      int width, Box box) {
  return encode_halves(map, tensor, {max_of(pages, 1), heads, page_size, width}, 0, box);
}

Status describe_terms(CUtensorMap& map, const HeadTensor<float>& terms, const Problem& problem, int queries) {
  const int padded = padded_queries(problem);
  HeadTensor<float> windows = terms;
  Extents extents{problem.batch, problem.heads_q, kRowTermCount, padded};
  if (problem.packed) {
    windows.batch_stride = kQueryAlignment;
    extents = {padded / kQueryAlignment + 1, problem.heads_q, kRowTermCount, kMaxLength};
  }
  return encode(map, windows, extents, problem.packed ? 1 : 0, {kRowTermCount, queries},
                CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace flash_ext::attention::sm90
