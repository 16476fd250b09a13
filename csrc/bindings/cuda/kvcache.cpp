// The ops on a 16-bit KV cache, on CUDA.
#include "attention/registry.h"
#include "bindings/cuda/cache_layout.h"

namespace flash_ext::bindings {
namespace {

using namespace attention;

// Whether the values are the keys' first channels, as in a latent cache.
bool is_part_of(const Tensor& v, const Tensor& k) {
  bool same = v.data_ptr() == k.data_ptr() && v.size(3) <= k.size(3);
  for (int dim = 0; dim < 4; ++dim) same &= v.size(dim) <= 1 || v.stride(dim) == k.stride(dim);
  return same;
}

CacheSizes sizes_of(const Tensor& k_cache, const Tensor& v_cache, bool heads_first) {
  require(k_cache.dim() == 4 && v_cache.dim() == 4, "caches must be 4-D");
  return {k_cache.size(0), k_cache.size(heads_first ? 2 : 1), k_cache.size(heads_first ? 1 : 2)};
}

Tensor append(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k_new, const Tensor& v_new,
              const Tensor& cache_seqlens, const OptionalTensor& block_table,
              const OptionalTensor& cache_starts, const OptionalTensor& cu_seqlens_q, int64_t queries,
              int64_t window_left, bool heads_first, int64_t caller) {
  const DeviceScope device(k_new);
  const CacheLayout cache(k_new, sizes_of(k_cache, v_cache, heads_first), block_table, cu_seqlens_q,
                          heads_first);
  AppendParams params = cache.append_params(
      k_new, v_new, cache.indices(cache_seqlens, cache_starts, cache.tokens_in(k_new), caller));
  OptionalTensor scratch;
  const Tensor wrong_sequences = cache.prepare_checks(params, device, queries, window_left, scratch);
  auto& [keys, values] = params.k_and_v;
  cache.require_16_bit_cache(k_cache, keys.width);
  cache.require_16_bit_cache(v_cache, values.width);
  keys.rows = cache.strided(k_cache), values.rows = cache.strided(v_cache);

  // A call that will find no kernel to attend with must leave the cache as it was.
  Problem problem{params.dtype, cache.batch, cache.heads, cache.heads, {keys.width, values.width}, {}};
  problem.values_in_keys = is_part_of(v_cache, k_cache);
  KernelId kernel{};
  ForwardLauncher launcher = nullptr;
  throw_if_error(choose_kernel(problem, device.info(), kernel));
  throw_if_error(find_launcher(kernel, launcher));
  if (problem.values_in_keys) values.width = 0;  // They arrive with the keys.
  if (cache.batch > 0) throw_if_error(append_to_cache(params, device.info(), device.stream()));
  return wrong_sequences;
}

std::tuple<Tensor, Tensor> attend(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                                  const Tensor& cache_seqlens, const OptionalTensor& block_table,
                                  const OptionalTensor& cache_starts, const OptionalTensor& cu_seqlens_q,
                                  const OptionalTensor& wrong_sequences, int64_t appended, int64_t num_splits,
                                  int64_t caller AND_OPTION_PARAMETERS) {
  require(!key_range && !mask && !block_mask && !bias && dropout_p == 0,
          "a cache takes no key_range, mask, bias or dropout");
  const CacheLayout cache(q, sizes_of(k_cache, v_cache, heads_first), block_table, cu_seqlens_q, heads_first);
  const KeySizes keys{cache.heads, cache.capacity, v_cache.size(-1), false, is_part_of(v_cache, k_cache)};
  AttentionCall call(q, keys, {cu_seqlens_q ? &*cu_seqlens_q : nullptr}, OPTIONS,
                     wrong_sequences.has_value());
  const ForwardParams params = cache.forward_params(
      call, cache.indices(cache_seqlens, cache_starts, appended, caller), wrong_sequences, num_splits);

  const auto rows_of = [&](const Tensor& stored, int width) {
    cache.require_16_bit_cache(stored, width);
    // Of an empty cache nothing is read, but TMA wants an address all the same.
    return stored.numel() > 0 ? call.pages_of(stored) : call.params.q;
  };
  call.params.k = rows_of(k_cache, call.params.problem.dims.qk);
  call.params.v = rows_of(v_cache, call.params.problem.dims.v);
  ForwardResults results = call.forward(q.scalar_type(), false, params);
  return {std::move(results.out), std::move(results.lse)};
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("kvcache_append", TORCH_BOX(&append));
  m.impl("attn_kvcache", TORCH_BOX(&attend));
}

}  // namespace flash_ext::bindings
