#include "merge/merge.h"

#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "bindings/cuda/row_layout.h"

namespace flash_ext::bindings {
namespace {

using Tensors = std::vector<Tensor>;

const Tensor& first_part(const Tensors& outs, const Tensors& lses) {
  require(!outs.empty() && outs.size() == lses.size(), "there must be parts, and an lse for each");
  require(outs[0].dim() == 3 || outs[0].dim() == 4, "outs must have 3 or 4 dimensions");
  require(outs[0].is_cuda(), "all tensors must be on one GPU");
  return outs[0];
}

// What both passes do: describe the parts, then their own operands, and launch.
class MergeCall {
 public:
  MergeCall(const Tensors& outs, const Tensors& lses, bool heads_first)
      : first_(first_part(outs, lses)),
        heads_first_(heads_first),
        scope_(first_),
        layout_(scope_, first_),
        rows_(checked_row_count(with_last_size(first_.sizes(), 1))),
        parts_(outs.size()) {
    for (size_t part = 0; part < parts_.size(); ++part) {
      add_like_out(parts_[part].out, outs[part]);
      add_like_lse(parts_[part].lse, lses[part]);
    }
  }

  void add_like_out(Rows& rows, const Tensor& tensor) {
    require(tensor.scalar_type() == first_.scalar_type() && tensor.sizes().equals(first_.sizes()),
            "outs and their gradient must have one type and shape");
    layout_.add(rows, tensor);
  }

  // As a view with the rows of the outs and a width of 1.
  void add_like_lse(Rows& rows, const Tensor& tensor) {
    const int64_t dims = first_.dim() - 1;
    require(tensor.scalar_type() == ScalarType::Float && tensor.dim() == dims,
            "lses and their gradient must be float32, with one dimension less than outs");
    const Tensor by_row = heads_first_ ? tensor : torch::stable::transpose(tensor, dims - 2, dims - 1);
    require(by_row.sizes().equals(first_.sizes().slice(0, dims)), "an lse does not match the rows of outs");
    layout_.add(rows, torch::stable::unsqueeze(by_row, dims), 1);
  }

  Tensor empty_like(const Tensor& tensor) const { return scope_.empty(tensor.sizes(), tensor.scalar_type()); }

  Tensor empty_for_each_part(const Tensor& tensor) const {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.insert(sizes.begin(), static_cast<int64_t>(parts_.size()));
    return scope_.empty(sizes, tensor.scalar_type());
  }

  template <class Problem>
  void run(Problem& problem) {
    if (rows_ == 0) return;
    problem.space = layout_.finish();
    OptionalTensor table;
    if (const auto bytes = static_cast<int64_t>(merge_table_bytes(parts_.size()))) {
      table = scope_.empty({bytes}, ScalarType::Byte);
      problem.table = static_cast<MergePart*>(table->data_ptr());
    }
    throw_if_error(run_merge(problem, parts_, scope_.stream()));
  }

 private:
  const Tensor& first_;
  const bool heads_first_;
  const DeviceScope scope_;
  RowLayout layout_;
  const int64_t rows_;  // Rows of width 0 count too.
  std::vector<MergePart> parts_;
};

std::tuple<Tensor, Tensor> merge_attn(const Tensors& outs, const Tensors& lses, bool heads_first) {
  MergeCall call(outs, lses, heads_first);
  const Tensor out = call.empty_like(outs[0]), lse = call.empty_like(lses[0]);
  MergeForward problem = {};
  call.add_like_out(problem.out, out);
  call.add_like_lse(problem.lse, lse);
  call.run(problem);
  return {out, lse};
}

std::tuple<Tensor, Tensor> merge_attn_bwd(const Tensor& dout, const OptionalTensor& dlse, const Tensors& outs,
                                          const Tensors& lses, bool heads_first) {
  MergeCall call(outs, lses, heads_first);
  const Tensor douts = call.empty_for_each_part(outs[0]), dlses = call.empty_for_each_part(lses[0]);
  MergeBackward problem = {};
  call.add_like_out(problem.dout, dout);
  if (dlse) call.add_like_lse(problem.dlse, *dlse);
  call.add_like_out(problem.douts, torch::stable::select(douts, 0, 0));
  call.add_like_lse(problem.dlses, torch::stable::select(dlses, 0, 0));
  problem.douts_stride = outs[0].numel() * size_of(problem.douts.dtype);
  problem.dlses_stride = lses[0].numel() * sizeof(float);
  call.run(problem);
  return {douts, dlses};
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("merge_attn", TORCH_BOX(&merge_attn));
  m.impl("merge_attn_bwd", TORCH_BOX(&merge_attn_bwd));
}

}  // namespace flash_ext::bindings
