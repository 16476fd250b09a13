#include "int4/int4.h"

#include <tuple>

#include "bindings/cuda/group_size.h"
#include "bindings/cuda/row_layout.h"
#include "common/integer.h"

namespace flash_ext::bindings {
namespace {

// The sizes that the format gives a tensor's parts.
struct Int4Sizes {
  int group_size;
  std::vector<int64_t> packed, groups;

  Int4Sizes(Sizes sizes, int64_t requested_group_size) {
    require_group_size(requested_group_size);
    const int64_t width = sizes.back();
    group_size =
        static_cast<int>(requested_group_size > 0 ? requested_group_size : max_of<int64_t>(width, 1));
    packed = with_last_size(sizes, ceil_div<int64_t>(width, kVectorSize));
    groups = with_last_size(sizes, ceil_div<int64_t>(width, group_size));
  }
};

Int4Rows describe(const Tensor& packed, const Tensor& scale, const OptionalTensor& offset, int group_size) {
  return {static_cast<uint32_t*>(packed.data_ptr()), scale.data_ptr(), offset ? offset->data_ptr() : nullptr,
          dtype_of(scale), group_size};
}

std::tuple<Tensor, Tensor, Tensor> quantize(const Tensor& x, int64_t group_size, bool symmetric) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  Rows rows;
  layout.add(rows, x);
  const Int4Sizes sizes(x.sizes(), group_size);
  const Tensor packed = scope.empty(sizes.packed, ScalarType::Int);
  const Tensor scale = scope.empty(sizes.groups, x.scalar_type());
  const OptionalTensor offset = symmetric ? OptionalTensor() : scope.empty(sizes.groups, x.scalar_type());
  if (!layout.empty()) {
    const RowSpace space = layout.finish();
    throw_if_error(
        quantize_int4(space, rows, describe(packed, scale, offset, sizes.group_size), scope.stream()));
  }
  return {packed, scale, offset ? *offset : scope.empty({0}, x.scalar_type())};
}

Tensor dequantize(const Tensor& packed, const Tensor& scale, const OptionalTensor& offset, int64_t padding,
                  int64_t group_size, ScalarType dtype) {
  require(packed.dim() > 0, "packed must have a dimension");
  const int64_t width = packed.sizes().back() * kVectorSize - padding;
  require(width >= 0, "padding exceeds the row");
  const std::vector<int64_t> out_sizes = with_last_size(packed.sizes(), width);
  checked_row_count(out_sizes);  // The layout would refuse too, but only after the allocations.
  const Int4Sizes sizes(out_sizes, group_size);
  const DeviceScope scope(packed);
  const auto dense = [&](const Tensor& part, Sizes expected, ScalarType type) {
    require_on_device(part, packed.get_device_index());
    require(part.sizes().equals(expected) && part.scalar_type() == type,
            "packed, scale and offset do not fit the width and the group size");
    return part.is_contiguous() ? part : dense_copy(scope, part, expected);
  };
  const Tensor words = dense(packed, sizes.packed, ScalarType::Int);
  const Tensor scales = dense(scale, sizes.groups, scale.scalar_type());
  const OptionalTensor offsets =
      offset ? dense(*offset, sizes.groups, scale.scalar_type()) : OptionalTensor();
  Tensor out = scope.empty(out_sizes, dtype);
  RowLayout layout(scope, out);
  Rows rows;
  layout.add(rows, out);
  if (layout.empty()) return out;
  const RowSpace space = layout.finish();
  throw_if_error(
      dequantize_int4(space, describe(words, scales, offsets, sizes.group_size), rows, scope.stream()));
  return out;
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("quantize_int4", TORCH_BOX(&quantize));
  m.impl("dequantize_int4", TORCH_BOX(&dequantize));
}

}  // namespace flash_ext::bindings
