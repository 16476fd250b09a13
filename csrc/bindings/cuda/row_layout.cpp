#include "bindings/cuda/row_layout.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "common/integer.h"

namespace flash_ext::bindings {
namespace {

// The kernels count columns and vectors in 32 bits. Addresses have 64.
constexpr int64_t kMaxWidth = 1'000'000'000, kMaxVectors = INT32_MAX;

}  // namespace

int64_t checked_row_count(Sizes sizes) {
  require(!sizes.empty() && sizes.size() <= DimSet().size(), "a row op takes tensors of 1 to 64 dimensions");
  require(sizes.back() <= kMaxWidth, "on a GPU, the last dimension is limited to 10^9 elements");
  int64_t rows = 1;
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) rows *= sizes[dim];
  require(rows * ceil_div<int64_t>(sizes.back(), kVectorSize) <= kMaxVectors,
          "on a GPU, rows * ceil(width / 8) must be under 2^31; split the tensor");
  return rows;
}

RowLayout::RowLayout(const DeviceScope& scope, const Tensor& x)
    : scope_(scope),
      sizes_(x.sizes()),
      device_(x.get_device_index()),
      rows_(checked_row_count(sizes_)),
      width_(static_cast<int>(sizes_.back())) {
  operands_.reserve(8);
}

void RowLayout::add(Rows& rows, const Tensor& tensor, std::optional<int64_t> width) {
  require_on_device(tensor, device_);
  const Sizes sizes = tensor.sizes();
  require(!sizes.empty() && sizes.size() <= sizes_.size() && sizes.back() == width.value_or(width_),
          "a tensor has the wrong width or too many dimensions");
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    require(sizes[dim] == 1 || sizes[dim] == sizes_[dim + sizes_.size() - sizes.size()],
            "a tensor does not broadcast against the rows");
  }
  rows.dtype = dtype_of(tensor);
  const bool adjacent = sizes.back() <= 1 || tensor.strides().back() == 1;
  const Tensor usable = adjacent ? tensor : dense_copy(scope_, tensor, sizes);
  operands_.push_back({&rows, usable, usable.sizes(), usable.strides()});
}

void RowLayout::add_if_given(Rows& rows, const OptionalTensor& tensor) {
  if (tensor) add(rows, *tensor);
}

Tensor RowLayout::add_output(Rows& rows, ScalarType type) {
  Tensor output = scope_.empty(sizes_, type);
  rows.dtype = dtype_of(output);
  operands_.push_back({&rows, output, sizes_, output.strides()});
  return output;
}

DimSet RowLayout::broadcast_dims(const Tensor& tensor) const {
  const Sizes sizes = tensor.sizes();
  const size_t missing = sizes_.size() - sizes.size();
  DimSet dims;
  for (size_t dim = 0; dim + 1 < sizes_.size(); ++dim) {
    dims[dim] = sizes_[dim] > 1 && (dim < missing || sizes[dim - missing] == 1);
  }
  return dims;
}

RowSpace RowLayout::finish(DimSet inner) {
  std::optional<RowSpace> space = merge_dims(inner);
  if (!space) {
    for (Operand& operand : operands_) {
      const std::vector<int64_t> sizes = with_last_size(sizes_, operand.sizes.back());
      const bool dense = operand.tensor.is_contiguous() && operand.sizes.equals(sizes);
      if (dense || operand.sizes.size() == 1) continue;
      const Tensor copy = dense_copy(scope_, operand.tensor, sizes);
      operand = {operand.rows, copy, copy.sizes(), copy.strides()};
    }
    space = merge_dims(inner);
    require(space.has_value(),
            "broadcast and full dimensions alternate too often; expand the smaller tensor");
  }

  for (const Operand& operand : operands_) {
    operand.rows->data = static_cast<char*>(operand.tensor.data_ptr());
    note_alignment(*operand.rows, operand.sizes.back());
  }
  return *space;
}

RowSpace RowLayout::finish_elementwise() {
  RowSpace space = finish();
  const auto gapless = [&](const Operand& operand) {
    return operand.rows->strides[0] == static_cast<uint64_t>(width_) * size_of(operand.rows->dtype);
  };
  if (width_ % kVectorSize == 0 || space.nested || rows_ * width_ > kMaxWidth ||
      !std::all_of(operands_.begin(), operands_.end(), gapless)) {
    return space;
  }
  space.count = 1;
  space.width = static_cast<int>(rows_ * width_);
  for (const Operand& operand : operands_) {
    operand.rows->strides[0] = 0;
    note_alignment(*operand.rows, space.width);
  }
  return space;
}

void RowLayout::note_alignment(Rows& rows, int64_t width) {
  rows.aligned = rows.address_bits() % 16 == 0 && width % kVectorSize == 0;
}

uint64_t RowLayout::stride_of(const Operand& operand, size_t dim) const {
  const size_t missing = sizes_.size() - operand.sizes.size();
  if (dim < missing || operand.sizes[dim - missing] == 1) return 0;
  return operand.strides[dim - missing] * size_of(operand.rows->dtype);
}

// Sets the operands' strides. Empty when more than kMaxRowDims dimensions remain.
std::optional<RowSpace> RowLayout::merge_dims(DimSet inner) {
  for (const Operand& operand : operands_) std::fill_n(operand.rows->strides, kMaxRowDims, 0);
  uint64_t merged_sizes[kMaxRowDims];
  int dims = 0;
  for (const bool take_inner : {true, false}) {
    for (size_t dim = sizes_.size() - 1; dim-- > 0;) {
      if (sizes_[dim] == 1 || inner[dim] != take_inner) continue;
      const auto continues = [&](const Operand& operand) {
        return stride_of(operand, dim) == operand.rows->strides[dims - 1] * merged_sizes[dims - 1];
      };
      if (dims > 0 && std::all_of(operands_.begin(), operands_.end(), continues)) {
        merged_sizes[dims - 1] *= sizes_[dim];
        continue;
      }
      if (dims == kMaxRowDims) return {};
      for (const Operand& operand : operands_) operand.rows->strides[dims] = stride_of(operand, dim);
      merged_sizes[dims++] = sizes_[dim];
    }
  }

  RowSpace space;
  space.count = static_cast<uint32_t>(rows_);
  space.width = width_;
  space.nested = dims > 1;
  for (int dim = 0; space.nested && dim < min_of(dims, kMaxRowDims - 1); ++dim) {
    space.sizes[dim] = Divisor(static_cast<uint32_t>(merged_sizes[dim]));
  }
  return space;
}

std::vector<int64_t> with_last_size(Sizes sizes, int64_t last) {
  std::vector<int64_t> result = sizes.vec();
  result.back() = last;
  return result;
}

Tensor dense_copy(const DeviceScope& scope, const Tensor& tensor, Sizes sizes) {
  Tensor copy = scope.empty(sizes, tensor.scalar_type());
  torch::stable::copy_(copy, tensor);
  return copy;
}

}  // namespace flash_ext::bindings
