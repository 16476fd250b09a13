// Schemas of the KV cache ops. Python validates shapes and types first. The CUDA kernels check the values of
// indices, and cache_indices does so for those on the host.
//   caches        (batch, capacity, kv_heads, dim), or with block_table (pages, page_size, kv_heads, dim),
//                 with any strides. One with a scale and an offset holds the packed words of affine INT4
//   group sizes   0 is a whole row, and is also passed for a cache that is not INT4
//   indices       contiguous int32 on the caches' device. cache_seqlens and cache_starts are (batch,), and
//                 block_table is (batch, columns), for a capacity of columns * page_size
//   cu_seqlens_q  (batch + 1,). With it, q, out and the new tokens are packed as (1, tokens, heads, dim), lse
//                 is (1, heads, tokens), a sequence has a new token for each query, and heads_first is false
//   heads_first   the second and third axes of q, out, the caches and the new tokens are exchanged
//   caller        the `Caller` whose names an error gives the arguments
#include "bindings/namespace.h"
#include "bindings/schemas/attention_options.h"

FLASH_EXT_SCHEMAS(m) {
  // -> (cache_seqlens, block_table, cache_starts, cu_seqlens_q) on `device`. It takes those that are on the
  // host, and returns a tensor of shape (0,) for each other. If `packed`, `queries` counts all tokens.
  m.def(
      "cache_indices(Tensor? cache_seqlens, Tensor? block_table, Tensor? cache_starts, Tensor? cu_seqlens_q, "
      "bool packed, SymInt pages, SymInt page_size, SymInt capacity, SymInt queries, SymInt appended, "
      "int window_left, int caller, Device device) -> (Tensor, Tensor, Tensor, Tensor)");

  // New token i goes to slot cache_seqlens + i. Returns which sequences had a wrong index, and wrote nothing.
  m.def(
      "kvcache_append(Tensor(a!) k_cache, Tensor(b!)? k_scale, Tensor(c!)? k_offset, Tensor(d!) v_cache, "
      "Tensor(e!)? v_scale, Tensor(f!)? v_offset, Tensor k_new, Tensor v_new, Tensor cache_seqlens, "
      "Tensor? block_table, Tensor? cache_starts, Tensor? cu_seqlens_q, SymInt queries, int k_group_size, "
      "int v_group_size, int window_left, bool heads_first, int caller) -> Tensor");

  // -> (out, lse), both contiguous. `appended` is the length of k_new, or 0, and a sequence ends after its
  // new tokens. wrong_sequences is what kvcache_append returned for the same indices. v_padding is the number
  // of unused codes in the last word of an INT4 value. num_splits = 0 leaves the choice to the kernels. Of
  // the options, key_range, mask, bias and dropout must be off.
  m.def(
      "attn_kvcache(Tensor q, Tensor k_cache, Tensor? k_scale, Tensor? k_offset, Tensor v_cache, "
      "Tensor? v_scale, Tensor? v_offset, Tensor cache_seqlens, Tensor? block_table, Tensor? cache_starts, "
      "Tensor? cu_seqlens_q, Tensor? wrong_sequences, SymInt appended, int k_group_size, int v_group_size, "
      "int v_padding, int num_splits, int caller" ATTENTION_OPTIONS ") -> (Tensor, Tensor)");
}
