#include "int4/int4.h"

#include <tuple>

#include "attention/plan/plan.h"
#include "bindings/cuda/row_layout.h"
#include "common/integer.h"
#include "int4/linear/linear.h"

namespace flash_ext::bindings {
namespace {

// The sizes that the format gives a tensor's parts.
struct Int4Sizes {
  int group_size;
  std::vector<int64_t> packed, groups;

  Int4Sizes(Sizes sizes, int64_t requested_group_size) {
    require(requested_group_size == 0 || requested_group_size == 32 || requested_group_size == 64 ||
                requested_group_size == 128,
            "group_size must be 32, 64, 128 or 0");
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

// The parts of a tensor of these sizes, checked and without gaps.
struct DenseParts {
  Tensor packed, scale;
  OptionalTensor offset;

  DenseParts(const DeviceScope& scope, const Int4Sizes& sizes, const Tensor& words, const Tensor& scales,
             const OptionalTensor& offsets)
      : packed(words), scale(scales), offset(offsets) {
    const auto make_dense = [&](Tensor& part, Sizes expected, ScalarType type) {
      require_on_device(part, words.get_device_index());
      require(part.sizes().equals(expected) && part.scalar_type() == type,
              "packed, scale and offset do not fit the width and the group size");
      if (!part.is_contiguous()) part = dense_copy(scope, part, expected);
    };
    make_dense(packed, sizes.packed, ScalarType::Int);
    make_dense(scale, sizes.groups, scales.scalar_type());
    if (offset) make_dense(*offset, sizes.groups, scales.scalar_type());
  }
};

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
  const DenseParts parts(scope, sizes, packed, scale, offset);
  Tensor out = scope.empty(out_sizes, dtype);
  RowLayout layout(scope, out);
  Rows rows;
  layout.add(rows, out);
  if (layout.empty()) return out;
  const RowSpace space = layout.finish();
  throw_if_error(dequantize_int4(space, describe(parts.packed, parts.scale, parts.offset, sizes.group_size),
                                 rows, scope.stream()));
  return out;
}

Tensor in_whole_chunks(const DeviceScope& scope, const Tensor& tensor) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
  return aligned && tensor.is_contiguous() ? tensor : dense_copy(scope, tensor, tensor.sizes());
}

void run_linear(const DeviceScope& scope, const linear::Problem& problem) {
  const linear::Sizes& sizes = problem.sizes;
  attention::Family family;
  throw_if_error(attention::choose_family(scope.info(), family));
  if (family == attention::Family::kSm90 && linear::sm90::run != nullptr &&
      linear::sm90::is_quicker_than_mma(sizes))
    return throw_if_error(
        linear::sm90::run(problem, linear::sm90::make_plan(sizes, scope.info()), scope.stream()));

  const linear::mma::Plan plan = linear::mma::make_plan(sizes, scope.info());
  const OptionalTensor parts =
      plan.splits > 1 ? scope.empty({plan.splits, sizes.tokens, sizes.outputs}, ScalarType::Float)
                      : OptionalTensor();
  throw_if_error(linear::mma::run(problem, plan, parts ? static_cast<float*>(parts->data_ptr()) : nullptr,
                                  scope.stream()));
}

Tensor fused_linear(const Tensor& x, const OptionalTensor& bias, const Tensor& packed, const Tensor& scale,
                    const OptionalTensor& offset, int64_t group_size) {
  require(x.dim() > 0 && packed.dim() == 2, "x must have a dimension, and packed two");
  require_on_device(x, packed.get_device_index());
  const DType dtype = dtype_of(x);
  require(dtype != DType::kFloat32, "the fused kernel takes float16 or bfloat16");
  const int64_t outputs = packed.sizes()[0], width = x.sizes().back();
  require(width > 0 && width % linear::kWidthMultiple == 0, "the width must be a positive multiple of 32");
  const int64_t tokens = x.numel() / width;
  require(tokens <= linear::kMaxTokens && max_of(outputs, width) <= linear::kMaxSize,
          "x or the weight is too large for the fused kernel");
  if (bias) {
    require_on_device(*bias, packed.get_device_index());
    require(bias->dim() == 1 && bias->numel() == outputs && bias->scalar_type() == x.scalar_type(),
            "bias must have x's type, and an element for each row of the weight");
  }
  const DeviceScope scope(x);
  const Int4Sizes sizes(std::vector<int64_t>{outputs, width}, group_size);
  const DenseParts parts(scope, sizes, packed, scale, offset);
  Tensor out = scope.empty(with_last_size(x.sizes(), outputs), x.scalar_type());
  if (tokens == 0 || outputs == 0) return out;

  const linear::Sizes product = {static_cast<int>(tokens), static_cast<int>(outputs),
                                 static_cast<int>(width)};
  const Tensor rows = in_whole_chunks(scope, x), words = in_whole_chunks(scope, parts.packed);
  const OptionalTensor biases = bias && !bias->is_contiguous() ? dense_copy(scope, *bias, {outputs}) : bias;
  run_linear(scope,
             {product, dtype, rows.data_ptr(), describe(words, parts.scale, parts.offset, sizes.group_size),
              biases ? biases->data_ptr() : nullptr, out.data_ptr()});
  return out;
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("quantize_int4", TORCH_BOX(&quantize));
  m.impl("dequantize_int4", TORCH_BOX(&dequantize));
  m.impl("int4_linear_fused", TORCH_BOX(&fused_linear));
}

}  // namespace flash_ext::bindings
