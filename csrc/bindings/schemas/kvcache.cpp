// Schemas of the KV cache ops. Python validates shapes and types first, but not the values of indices.
//   caches        (batch, capacity, kv_heads, dim), or with block_table (pages, page_size, kv_heads, dim),
//                 with any strides. One with a scale and an offset holds the packed words of affine INT4
//   group sizes   0 is a whole row, and is also passed for a cache that is not INT4
//   indices       contiguous int32 on the caches' device. cache_seqlens and cache_starts are (batch,), and
//                 block_table is (batch, columns), for a capacity of columns * page_size
//   heads_first   the second and third axes of q, out, the caches and the new tokens are exchanged
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  // New token i goes to slot cache_seqlens + i. It is dropped if that slot or its page does not exist.
  m.def(
      "kvcache_append(Tensor(a!) k_cache, Tensor(b!)? k_scale, Tensor(c!)? k_offset, Tensor(d!) v_cache, "
      "Tensor(e!)? v_scale, Tensor(f!)? v_offset, Tensor k_new, Tensor v_new, Tensor cache_seqlens, "
      "Tensor? block_table, int k_group_size, int v_group_size, bool heads_first) -> ()");

  // -> (out, lse), both contiguous. A sequence ends at cache_seqlens + appended, a sum that may overflow 32
  // bits, clamped to [0, capacity]. Its start is clamped to [0, end], and page ids to the pages that exist.
  // v_padding is the number of unused codes in the last word of an INT4 value. num_splits = 0 leaves the
  // choice to the kernel. The other options are as in attention.cpp.
  m.def(
      "attn_kvcache(Tensor q, Tensor k_cache, Tensor? k_scale, Tensor? k_offset, Tensor v_cache, "
      "Tensor? v_scale, Tensor? v_offset, Tensor cache_seqlens, Tensor? block_table, Tensor? cache_starts, "
      "Tensor? alibi_slopes, Tensor? sink_logits, SymInt appended, int k_group_size, int v_group_size, "
      "int v_padding, float scale, int window_left, int window_right, float softcap, int num_splits, "
      "bool heads_first) -> (Tensor, Tensor)");
}
