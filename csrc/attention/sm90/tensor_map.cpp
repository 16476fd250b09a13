#include "attention/sm90/tensor_map.h"

#include <utility>

#include "hopper/tensor_map_encoder.h"

namespace flash_ext::attention::sm90 {
namespace {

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
  const auto size = [](int extent) { return static_cast<cuuint64_t>(extent); };
  const auto bytes = [](int64_t stride) { return static_cast<cuuint64_t>(stride) * sizeof(Element); };
  constexpr cuuint64_t kFullTurn = (cuuint64_t{1} << 63) / kWrapIndex * 2;
  const cuuint64_t wrap_stride =
      back_step == 0 ? 0 : kFullTurn - bytes(back_step) * (kMaxLength / kWrapIndex);
  TensorAxes axes{
      5,
      {size(extents.cols), size(extents.rows), size(extents.heads), size(extents.batch),
       size(kWrapIndex + 1)},
      {bytes(tensor.row_stride), bytes(tensor.head_stride), bytes(tensor.batch_stride), wrap_stride},
      {static_cast<cuuint32_t>(box.cols), static_cast<cuuint32_t>(box.rows),
       static_cast<cuuint32_t>(box.heads), 1, 1}};
  if (box.heads > 1) {  // See PairedAxis.
    std::swap(axes.sizes[1], axes.sizes[2]);
    std::swap(axes.byte_strides[0], axes.byte_strides[1]);
    std::swap(axes.box_sizes[1], axes.box_sizes[2]);
  }
  return encode_tensor_map(map, tensor.data, type, axes, swizzle);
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
