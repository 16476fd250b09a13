// The ops on an INT4 KV cache, on CUDA.
#include "bindings/cuda/cache_layout.h"

namespace flash_ext::bindings {
namespace {

using namespace attention;

constexpr auto kCaller = static_cast<int64_t>(Caller::kKvcache);

struct Int4Tensors {
  const Tensor &blocks, &exact, &exact_slots;
  int64_t page_size;

  CacheSizes sizes() const {
    require(blocks.dim() == 4 && exact.dim() == 4, "an INT4 cache's blocks and exact tokens must be 4-D");
    return {blocks.size(0), page_size, blocks.size(2)};
  }

  // `tokens` is q or k_new.
  Int4Cache in(const CacheLayout& layout, const Tensor& tokens, int64_t v_dim) const {
    const HeadDims widths{round_up(as_size(tokens.size(3)), kStoredWidthMultiple),
                          round_up(as_size(v_dim), kStoredWidthMultiple)};
    const Int4Cache cache{static_cast<uint32_t*>(blocks.data_ptr()),
                          static_cast<char*>(exact.data_ptr()),
                          static_cast<ExactSlots*>(exact_slots.data_ptr()),
                          ceil_div(as_size(page_size), kBlockTokens),
                          layout.heads,
                          widths,
                          size_of(dtype_of(tokens))};
    require(widths.qk + int64_t{widths.v} < 1 << 20, "the heads are too wide for an INT4 cache");
    require(layout.pages.table == nullptr || page_size % kBlockTokens == 0,
            "the pages of an INT4 cache must be whole blocks");
    require(1.0 * layout.pages.count * cache.blocks_per_page * layout.heads < kMaxLength,
            "an INT4 cache must have fewer than 2^30 blocks over all heads");
    const auto require_part = [&](const Tensor& part, ScalarType type, Sizes shape) {
      layout.require_tensor(part, type, shape);
      require(part.is_contiguous() && reinterpret_cast<uintptr_t>(part.data_ptr()) % 16 == 0,
              "the tensors of an INT4 cache must be contiguous, and start on 16 bytes");
    };
    const int64_t rows = exact.size(0);
    require_part(blocks, ScalarType::Int,
                 {layout.pages.count, cache.blocks_per_page, layout.heads, cache.block_words()});
    require_part(exact, tokens.scalar_type(),
                 {rows, layout.heads, kFirstTokens + kRingTokens, widths.qk + widths.v});
    require_part(exact_slots, ScalarType::Int, {rows, layout.heads, sizeof(ExactSlots) / sizeof(int)});
    return cache;
  }

  CacheIndices with_rows(CacheIndices indices, const CacheLayout& layout, const OptionalTensor& rows) const {
    indices.row_count = as_size(exact.size(0));
    require(rows ? layout.pages.table != nullptr || layout.capacity == 0 : indices.row_count == layout.batch,
            "an INT4 cache needs a row for each sequence, or pages and cache_rows");
    if (rows) indices.rows = layout.data_of<int>(*rows, {layout.batch});
    return indices;
  }
};

std::tuple<Tensor, Tensor, Tensor> attend(
    const Tensor& q, const Tensor& blocks, const Tensor& exact, const Tensor& exact_slots, int64_t page_size,
    const OptionalTensor& k_new, const OptionalTensor& v_new, const Tensor& cache_seqlens,
    const OptionalTensor& block_table, const OptionalTensor& cache_starts, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& cache_rows, int64_t v_dim, int64_t num_splits AND_OPTION_PARAMETERS) {
  require(!key_range && !mask && !block_mask && !bias && dropout_p == 0,
          "a cache takes no key_range, mask, bias or dropout");
  require(k_new.has_value() == v_new.has_value(), "new keys come with new values");
  const Int4Tensors stored{blocks, exact, exact_slots, page_size};
  const CacheLayout layout(q, stored.sizes(), block_table, cu_seqlens_q, heads_first);
  AttentionCall call(q, {layout.heads, layout.capacity, v_dim, true},
                     {cu_seqlens_q ? &*cu_seqlens_q : nullptr}, OPTIONS);
  const Int4Cache cache = stored.in(layout, q, v_dim);
  const int appended = k_new ? layout.tokens_in(*k_new) : 0;
  const CacheIndices indices =
      stored.with_rows(layout.indices(cache_seqlens, cache_starts, appended, kCaller), layout, cache_rows);

  OptionalTensor wrong_sequences, scratch;
  if (k_new) {
    require(k_new->size(-1) == q.size(3) && v_new->size(-1) == v_dim, "the new tokens must fit the cache");
    AppendParams checks = layout.append_params(*k_new, *v_new, indices);
    wrong_sequences = layout.prepare_checks(checks, call.device, layout.tokens_in(q), window_left, scratch);
    if (layout.batch > 0) throw_if_error(check_append(checks, call.device.info(), call.device.stream()));
    call.params.k = call.rows_of(*k_new), call.params.v = call.rows_of(*v_new);
  }
  ForwardParams params = layout.forward_params(call, indices, wrong_sequences, num_splits);
  params.int4 = cache;
  ForwardResults results = call.forward(q.scalar_type(), false, params);
  return {std::move(results.out), std::move(results.lse),
          k_new ? *wrong_sequences : call.device.empty({0}, ScalarType::Bool)};
}

void append(const Tensor& blocks, const Tensor& exact, const Tensor& exact_slots, int64_t page_size,
            const Tensor& k_new, const Tensor& v_new, const Tensor& cache_seqlens,
            const OptionalTensor& block_table, const OptionalTensor& cache_starts,
            const OptionalTensor& cu_seqlens_q, const OptionalTensor& cache_rows,
            const OptionalTensor& wrong_sequences, bool heads_first) {
  const DeviceScope device(k_new, wrong_sequences.has_value());
  require(wrong_sequences || !(block_table || cu_seqlens_q), "pages and offsets must have been checked");
  const Int4Tensors stored{blocks, exact, exact_slots, page_size};
  const CacheLayout layout(k_new, stored.sizes(), block_table, cu_seqlens_q, heads_first);
  const CacheIndices indices = layout.indices(cache_seqlens, cache_starts, layout.tokens_in(k_new), kCaller);
  AppendParams params = layout.append_params(k_new, v_new, stored.with_rows(indices, layout, cache_rows));
  require(1.0 * layout.batch * layout.heads < kMaxLength, "batch * heads must be below 2^30");
  if (wrong_sequences)
    params.wrong_sequences = const_cast<bool*>(layout.data_of<bool>(*wrong_sequences, {layout.batch}));
  throw_if_error(
      append_to_int4_cache(params, stored.in(layout, k_new, v_new.size(3)), device.info(), device.stream()));
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("attn_int4_cache", TORCH_BOX(&attend));
  m.impl("int4_cache_append", TORCH_BOX(&append));
}

}  // namespace flash_ext::bindings
