#include "bindings/cuda/cache_layout.h"

#include "bindings/cuda/wrong_index.h"

namespace flash_ext::bindings {

using namespace attention;

CacheLayout::CacheLayout(const Tensor& tokens, CacheSizes sizes, const OptionalTensor& table,
                         const OptionalTensor& offsets, bool heads_first)
    : gpu_(tokens.get_device_index()),
      type_(tokens.scalar_type()),
      head_dim_(heads_first ? 1 : 2),
      row_dim_(heads_first ? 2 : 1) {
  require(tokens.dim() == 4 && (!table || table->dim() == 2), "tokens must be 4-D, and block_table 2-D");
  require(!offsets || (tokens.size(0) == 1 && !heads_first), "packed tokens are a batch of one");
  packed = offsets.has_value();
  batch = as_size(packed ? offsets->numel() - 1 : tokens.size(0));
  heads = as_size(sizes.heads);
  page_size_ = as_size(sizes.page_size);
  pages = {nullptr, table ? as_size(table->size(1)) : 1, as_size(sizes.pages),
           Divisor(max_of(page_size_, 1))};
  require(table ? pages.count > 0 : pages.count == batch,
          "a cache needs pages, or an entry for each sequence");
  if (table) pages.table = data_of<int>(*table, {batch, pages.columns});
  if (packed) offsets_ = data_of<int>(*offsets, {batch + 1});
  capacity = as_size(int64_t{pages.columns} * page_size_);
}

CacheIndices CacheLayout::indices(const Tensor& lengths, const OptionalTensor& starts, int64_t appended,
                                  int64_t caller) const {
  require(packed || appended <= capacity, "k_new has more tokens than a sequence's capacity");
  return {pages,
          capacity,
          data_of<int>(lengths, {batch}),
          starts ? data_of<int>(*starts, {batch}) : nullptr,
          packed ? 0 : as_size(appended),
          index_reporter(static_cast<Caller>(caller)),
          packed && appended > 0};
}

void CacheLayout::require_16_bit_cache(const Tensor& cache, int width) const {
  require(size_of(dtype_of(cache)) == 2, "on CUDA, attn_kvcache takes fp16 or bf16");
  require_tensor(cache, type_, shape_of(pages.count, page_size_, width));
}

StridedTensor<uint16_t> CacheLayout::strided(const Tensor& tensor) const {
  const Sizes strides = tensor.strides();
  return {{static_cast<uint16_t*>(tensor.data_ptr()), strides[0], strides[head_dim_], strides[row_dim_]},
          strides[3]};
}

AppendParams CacheLayout::append_params(const Tensor& k_new, const Tensor& v_new,
                                        const CacheIndices& indices) const {
  const int count = tokens_in(k_new);
  const double rows = 1.0 * (packed ? 1 : batch) * count * max_of(heads, 1);
  require(rows < kMaxLength, "batch * new tokens * heads must be below 2^30");
  const auto side = [&](const Tensor& tokens) -> Appended {
    const int width = as_size(tokens.size(-1));
    require(width > 0, "a head dim must be positive");
    require_tensor(tokens, type_, shape_of(packed ? 1 : batch, count, width));
    return {strided(tokens), width, {}};
  };
  return {dtype_of(k_new), batch, heads, count, -1, indices, {side(k_new), side(v_new)}, nullptr, offsets_};
}

Tensor CacheLayout::prepare_checks(AppendParams& params, const DeviceScope& device, int64_t queries,
                                   int64_t window_left, OptionalTensor& scratch) const {
  if (packed) {
    require(queries == params.queries, "packed sequences have a new token for each query");
    scratch = device.empty({batch, 2}, ScalarType::Int);
    params.tokens_of = static_cast<Range*>(scratch->data_ptr());
  }
  params.queries = as_size(queries);
  params.window_left = Window::of(window_left, -1).left;
  Tensor wrong_sequences = device.empty({batch}, ScalarType::Bool);
  params.wrong_sequences = static_cast<bool*>(wrong_sequences.data_ptr());
  return wrong_sequences;
}

ForwardParams CacheLayout::forward_params(AttentionCall& call, const CacheIndices& indices,
                                          const OptionalTensor& wrong_sequences, int64_t num_splits) const {
  Problem& problem = call.params.problem;
  problem.source = KeySource::kCache;
  problem.may_decode = true;
  problem.num_splits = min_of(as_size(num_splits), kMostSplits);
  require((1.0 * problem.batch * problem.seqlen_q() + (packed ? batch + 2 : 0)) * problem.heads_q *
                  max_of(problem.num_splits, 1) <
              kMaxLength,
          "batch * heads * queries * num_splits must be below 2^30");

  ForwardParams params{};
  params.cache = indices;
  if (wrong_sequences && batch > 0) params.cache.reporter.record = nullptr;
  call.params.options.packing.reporter = params.cache.reporter;
  // Without pages a kernel repeats the append's checks, which spares it a load.
  if (wrong_sequences && pages.table != nullptr)
    params.wrong_sequences = data_of<bool>(*wrong_sequences, {batch});
  return params;
}

std::array<int64_t, 4> CacheLayout::shape_of(int first, int rows, int width) const {
  std::array<int64_t, 4> sizes{first, 0, 0, width};
  sizes[head_dim_] = heads;
  sizes[row_dim_] = rows;
  return sizes;
}

}  // namespace flash_ext::bindings
