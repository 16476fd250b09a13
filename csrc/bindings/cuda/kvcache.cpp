// The KV cache ops on CUDA.
#include "attention/passes/cache_passes.h"
#include "attention/registry.h"
#include "bindings/cuda/attention_call.h"
#include "bindings/cuda/group_size.h"
#include "bindings/cuda/wrong_index.h"

namespace flash_ext::bindings {
namespace {

using namespace attention;

constexpr int kCodesPerWord = 8;

// The keys or the values of a cache.
struct Stored {
  const Tensor& data;
  const OptionalTensor &scale, &offset;
  int64_t group_size;

  bool is_int4() const { return scale.has_value(); }

  int group_shift() const {
    require_group_size(group_size);
    return group_size == 0 ? kWholeHeadShift : __builtin_ctzll(group_size);
  }
};

// Whether the values are the keys' first channels, as in a latent cache.
bool is_part_of(const Tensor& v, const Tensor& k) {
  bool same = v.data_ptr() == k.data_ptr() && v.size(3) <= k.size(3);
  for (int dim = 0; dim < 4; ++dim) same &= v.size(dim) <= 1 || v.stride(dim) == k.stride(dim);
  return same;
}

// The sizes that all tensors of a cache share, and its indices.
class CacheLayout {
 public:
  // `tokens` is q or k_new.
  CacheLayout(const Tensor& tokens, const Tensor& k_cache, const OptionalTensor& table,
              const OptionalTensor& offsets, bool heads_first)
      : gpu_(tokens.get_device_index()),
        type_(tokens.scalar_type()),
        head_dim_(heads_first ? 1 : 2),
        row_dim_(heads_first ? 2 : 1) {
    require(tokens.dim() == 4 && k_cache.dim() == 4 && (!table || table->dim() == 2),
            "tokens and caches must be 4-D, and block_table 2-D");
    require(size_of(dtype_of(tokens)) == 2, "on CUDA, attn_kvcache takes fp16 or bf16");
    require(!offsets || (tokens.size(0) == 1 && !heads_first), "packed tokens are a batch of one");
    packed = offsets.has_value();
    batch = as_size(packed ? offsets->numel() - 1 : tokens.size(0));
    heads = as_size(k_cache.size(head_dim_));
    page_size_ = as_size(k_cache.size(row_dim_));
    pages = {nullptr, table ? as_size(table->size(1)) : 1, as_size(k_cache.size(0)),
             Divisor(max_of(page_size_, 1))};
    require(table ? pages.count > 0 : pages.count == batch,
            "a cache needs pages, or an entry for each sequence");
    if (table) pages.table = data_of<int>(*table, {batch, pages.columns});
    capacity = as_size(int64_t{pages.columns} * page_size_);
  }

  bool packed;
  int batch, heads, capacity;
  Pages pages;

  CacheIndices indices(const Tensor& lengths, const OptionalTensor& starts, int64_t appended,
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

  // Of int32 or bool.
  template <class Element>
  const Element* data_of(const Tensor& tensor, Sizes shape) const {
    require_tensor(tensor, std::is_same_v<Element, bool> ? ScalarType::Bool : ScalarType::Int, shape);
    require(tensor.is_contiguous(), "the indices of a cache must be contiguous");
    return static_cast<const Element*>(tensor.data_ptr());
  }

  void require_cache(const Stored& stored, int width) const {
    const auto shape = [&](int last) { return shape_of(pages.count, page_size_, last); };
    require(width > 0, "a head dim must be positive");
    require(stored.is_int4() == stored.offset.has_value(), "an INT4 cache has both a scale and an offset");
    if (!stored.is_int4()) return require_tensor(stored.data, type_, shape(width));
    require_tensor(stored.data, ScalarType::Int, shape(ceil_div(width, kCodesPerWord)));
    require_tensor(*stored.scale, type_, shape(ceil_div(width, 1 << stored.group_shift())));
    require_tensor(*stored.offset, type_, stored.scale->sizes());
  }

  int tokens_in(const Tensor& tokens) const { return as_size(tokens.size(row_dim_)); }

  Appended appended(const Tensor& tokens, int count, const Stored& stored) const {
    Appended result{};
    result.width = as_size(tokens.size(-1));
    require_tensor(tokens, type_, shape_of(packed ? 1 : batch, count, result.width));
    require_cache(stored, result.width);
    result.tokens = strided<uint16_t>(tokens);
    if (stored.is_int4()) {
      result.words = strided<uint32_t>(stored.data);
      result.scale = strided<uint16_t>(*stored.scale);
      result.offset = strided<uint16_t>(*stored.offset);
      result.group_shift = stored.group_shift();
    } else {
      result.rows = strided<uint16_t>(stored.data);
    }
    return result;
  }

 private:
  void require_tensor(const Tensor& tensor, ScalarType type, Sizes shape) const {
    require_attention_tensor(tensor, gpu_, type, shape);
  }

  std::array<int64_t, 4> shape_of(int first, int rows, int width) const {
    std::array<int64_t, 4> sizes{first, 0, 0, width};
    sizes[head_dim_] = heads;
    sizes[row_dim_] = rows;
    return sizes;
  }

  template <class Element>
  StridedTensor<Element> strided(const Tensor& tensor) const {
    const Sizes strides = tensor.strides();
    return {{static_cast<Element*>(tensor.data_ptr()), strides[0], strides[head_dim_], strides[row_dim_]},
            strides[3]};
  }

  int gpu_;
  ScalarType type_;
  int head_dim_, row_dim_, page_size_;
};

Tensor append(const Tensor& k_cache, const OptionalTensor& k_scale, const OptionalTensor& k_offset,
              const Tensor& v_cache, const OptionalTensor& v_scale, const OptionalTensor& v_offset,
              const Tensor& k_new, const Tensor& v_new, const Tensor& cache_seqlens,
              const OptionalTensor& block_table, const OptionalTensor& cache_starts,
              const OptionalTensor& cu_seqlens_q, int64_t queries, int64_t k_group_size, int64_t v_group_size,
              int64_t window_left, bool heads_first, int64_t caller) {
  const DeviceScope device(k_new);
  const CacheLayout cache(k_new, k_cache, block_table, cu_seqlens_q, heads_first);
  const int tokens = cache.tokens_in(k_new);
  const Tensor wrong_sequences = device.empty({cache.batch}, ScalarType::Bool);
  AppendParams params{dtype_of(k_new),
                      cache.batch,
                      cache.heads,
                      as_size(queries),
                      Window::of(window_left, -1).left,
                      cache.indices(cache_seqlens, cache_starts, tokens, caller),
                      {cache.appended(k_new, tokens, {k_cache, k_scale, k_offset, k_group_size}),
                       cache.appended(v_new, tokens, {v_cache, v_scale, v_offset, v_group_size})},
                      static_cast<bool*>(wrong_sequences.data_ptr())};
  OptionalTensor scratch;
  if (cache.packed) {
    require(queries == tokens, "packed sequences have a new token for each query");
    scratch = device.empty({cache.batch, 2}, ScalarType::Int);
    params.offsets = cache.data_of<int>(*cu_seqlens_q, {cache.batch + 1});
    params.tokens_of = static_cast<Range*>(scratch->data_ptr());
  }
  const double rows = 1.0 * (cache.packed ? 1 : cache.batch) * tokens * max_of(cache.heads, 1);
  require(rows < kMaxLength, "batch * new tokens * heads must be below 2^30");

  // A call that will find no kernel to attend with must leave the cache as it was.
  auto& [keys, values] = params.k_and_v;
  Problem problem{params.dtype, cache.batch, cache.heads, cache.heads, {keys.width, values.width}, {}};
  problem.int4_caches = k_scale.has_value() + v_scale.has_value();
  problem.values_in_keys = problem.int4_caches == 0 && is_part_of(v_cache, k_cache);
  KernelId kernel{};
  ForwardLauncher launcher = nullptr;
  throw_if_error(choose_kernel(problem, device.info(), kernel));
  throw_if_error(find_launcher(kernel, launcher));
  if (problem.values_in_keys) values.width = 0;  // They arrive with the keys.
  if (cache.batch > 0) throw_if_error(append_to_cache(params, device.info(), device.stream()));
  return wrong_sequences;
}

std::tuple<Tensor, Tensor> attend(const Tensor& q, const Tensor& k_cache, const OptionalTensor& k_scale,
                                  const OptionalTensor& k_offset, const Tensor& v_cache,
                                  const OptionalTensor& v_scale, const OptionalTensor& v_offset,
                                  const Tensor& cache_seqlens, const OptionalTensor& block_table,
                                  const OptionalTensor& cache_starts, const OptionalTensor& cu_seqlens_q,
                                  const OptionalTensor& wrong_sequences, int64_t appended,
                                  int64_t k_group_size, int64_t v_group_size, int64_t v_padding,
                                  int64_t num_splits, int64_t caller AND_OPTION_PARAMETERS) {
  require(!key_range && !mask && !bias && dropout_p == 0,
          "a cache takes no key_range, mask, bias or dropout");
  const CacheLayout cache(q, k_cache, block_table, cu_seqlens_q, heads_first);
  const Stored k{k_cache, k_scale, k_offset, k_group_size}, v{v_cache, v_scale, v_offset, v_group_size};
  const int64_t value_width = v.is_int4() ? v_cache.size(-1) * kCodesPerWord - v_padding : v_cache.size(-1);
  require(v_cache.dim() == 4, "caches must be 4-D");
  const KeySizes keys{cache.heads, cache.capacity, value_width, k.is_int4() + v.is_int4(),
                      is_part_of(v_cache, k_cache)};
  AttentionCall call(q, keys, {cu_seqlens_q ? &*cu_seqlens_q : nullptr}, OPTIONS,
                     wrong_sequences.has_value());
  Problem& problem = call.params.problem;
  problem.source = KeySource::kCache;
  problem.may_decode = true;
  problem.num_splits = min_of(as_size(num_splits), kMostSplits);
  require((1.0 * problem.batch * problem.seqlen_q() + (cache.packed ? cache.batch + 2 : 0)) *
                  problem.heads_q * max_of(problem.num_splits, 1) <
              kMaxLength,
          "batch * heads * queries * num_splits must be below 2^30");

  const auto read = [&](const Stored& stored, int width, HalfTensor& rows) {
    cache.require_cache(stored, width);
    require(!stored.is_int4() || width % kSmallestGroup == 0,
            "the op takes INT4 head dims that are multiples of 32");
    // Of an empty cache nothing is read, but TMA wants an address all the same.
    rows = stored.data.numel() > 0 ? call.pages_of(stored.data) : call.params.q;
    if (!stored.is_int4()) return Coding{};
    return Coding{call.pages_of(*stored.scale, 2), call.pages_of(*stored.offset, 2), stored.group_shift()};
  };
  ForwardParams params{};
  params.cache = cache.indices(cache_seqlens, cache_starts, appended, caller);
  if (wrong_sequences && cache.batch > 0) params.cache.reporter.record = nullptr;
  call.params.options.packing.reporter = params.cache.reporter;
  // Without pages a kernel repeats the append's checks, which spares it a load.
  if (wrong_sequences && block_table)
    params.wrong_sequences = cache.data_of<bool>(*wrong_sequences, {cache.batch});
  params.k_coding = read(k, problem.dims.qk, call.params.k);
  params.v_coding = read(v, problem.dims.v, call.params.v);
  ForwardResults results = call.forward(q.scalar_type(), false, params);
  return {std::move(results.out), std::move(results.lse)};
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("kvcache_append", TORCH_BOX(&append));
  m.impl("attn_kvcache", TORCH_BOX(&attend));
}

}  // namespace flash_ext::bindings
