// Schemas of the KV cache ops. Python validates shapes and types first. The CUDA kernels check the values of
// indices, and cache_indices does so for those on the host.
//   caches        (batch, capacity, kv_heads, dim), or with block_table (pages, page_size, kv_heads, dim),
//                 with any strides.
//   blocks, exact, exact_slots, page_size   an INT4 cache, as in attention/model/int4_cache.h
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

  // The same for the rows of an INT4 cache. Sequences that append must differ in theirs.
  m.def(
      "int4_cache_rows(Tensor cache_rows, Tensor? cu_seqlens_q, SymInt rows, bool all_append, Device device) "
      "-> Tensor");

  // New token i goes to slot cache_seqlens + i. Returns which sequences had a wrong index, and wrote nothing.
  m.def(
      "kvcache_append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k_new, Tensor v_new, "
      "Tensor cache_seqlens, Tensor? block_table, Tensor? cache_starts, Tensor? cu_seqlens_q, "
      "SymInt queries, int window_left, bool heads_first, int caller) -> Tensor");

  // -> (out, lse), both contiguous. `appended` is the length of k_new, or 0, and a sequence ends after its
  // new tokens. wrong_sequences is what kvcache_append returned for the same indices. num_splits = 0 leaves
  // the choice to the kernels. Of the options, key_range, mask, bias and dropout must be off.
  m.def(
      "attn_kvcache(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens, Tensor? block_table, "
      "Tensor? cache_starts, Tensor? cu_seqlens_q, Tensor? wrong_sequences, SymInt appended, "
      "int num_splits, int caller" ATTENTION_OPTIONS ") -> (Tensor, Tensor)");

  // -> (out, lse, wrong_sequences). Here attention comes before the append, and so sees the new tokens
  // unrounded. It checks their indices. Without any, wrong_sequences has shape (0,).
  m.def(
      "attn_int4_cache(Tensor q, Tensor blocks, Tensor exact, Tensor exact_slots, SymInt page_size, "
      "Tensor? k_new, Tensor? v_new, Tensor cache_seqlens, Tensor? block_table, Tensor? cache_starts, "
      "Tensor? cu_seqlens_q, Tensor? cache_rows, SymInt v_dim, int num_splits" ATTENTION_OPTIONS
      ") -> (Tensor, Tensor, Tensor)");

  // It also takes fp32, and any head dim. Only pages and offsets need wrong_sequences.
  m.def(
      "int4_cache_append(Tensor(a!) blocks, Tensor(b!) exact, Tensor(c!) exact_slots, SymInt page_size, "
      "Tensor k_new, Tensor v_new, Tensor cache_seqlens, Tensor? block_table, Tensor? cache_starts, "
      "Tensor? cu_seqlens_q, Tensor? cache_rows, Tensor? wrong_sequences, bool heads_first) -> ()");
}
