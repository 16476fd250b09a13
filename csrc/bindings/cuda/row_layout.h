// Describes the tensors of a row op to its kernel, merging their leading dimensions where all allow it.
#pragma once

#include <bitset>
#include <vector>

#include "bindings/cuda/torch_support.h"
#include "common/rows.h"

namespace flash_ext::bindings {

using DimSet = std::bitset<64>;

// Keep it until the kernel is launched: it owns the copies that some layouts need.
class RowLayout {
 public:
  // The rows are those of `x`, which must outlive the layout.
  RowLayout(const DeviceScope& scope, const Tensor& x);

  bool empty() const { return rows_ == 0 || width_ == 0; }
  int width() const { return width_; }

  // `finish` will fill in `rows`. The tensor broadcasts against x's leading dimensions. Its last dimension
  // is `width`, by default x's.
  void add(Rows& rows, const Tensor& tensor, std::optional<int64_t> width = {});
  void add_if_given(Rows& rows, const OptionalTensor& tensor);

  // Adds a new contiguous tensor of x's shape.
  Tensor add_output(Rows& rows, ScalarType type);

  // The leading dimensions of x that `tensor` lacks, or has with size 1.
  DimSet broadcast_dims(const Tensor& tensor) const;

  // Numbers the rows so that the dimensions in `inner` vary fastest.
  RowSpace finish(DimSet inner = {});

  // For work in which rows play no part. Where they follow each other without gaps they become one, so that
  // their width does not decide the alignment.
  RowSpace finish_elementwise();

 private:
  struct Operand {
    Rows* rows;
    Tensor tensor;
    Sizes sizes, strides;
  };

  static void note_alignment(Rows& rows, int64_t width);
  uint64_t stride_of(const Operand& operand, size_t dim) const;
  std::optional<RowSpace> merge_dims(DimSet inner);

  const DeviceScope& scope_;
  Sizes sizes_;
  int32_t device_;
  int64_t rows_;
  int width_;
  std::vector<Operand> operands_;
};

// Refuses sizes that the kernels cannot count, and returns the number of rows.
int64_t checked_row_count(Sizes sizes);

std::vector<int64_t> with_last_size(Sizes sizes, int64_t last);

// A contiguous copy, broadcast to `sizes`.
Tensor dense_copy(const DeviceScope& scope, const Tensor& tensor, Sizes sizes);

inline void require_on_device(const Tensor& tensor, int32_t device) {
  require(tensor.is_cuda() && tensor.get_device_index() == device, "all tensors must be on one GPU");
}

}  // namespace flash_ext::bindings
