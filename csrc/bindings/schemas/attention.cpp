// Schemas of the attention ops. Python validates and normalizes the arguments first. Every output is
// contiguous, and one that was not asked for has shape (0,).
#include "bindings/namespace.h"
#include "bindings/schemas/attention_options.h"

// The offsets are contiguous int32 (sequences + 1,), on q's device. The CUDA kernels check their values, and
// packed_offsets does so for those on the host.
#define PACKED_OPTIONS ", Tensor cu_seqlens_q, Tensor cu_seqlens_k" ATTENTION_OPTIONS

FLASH_EXT_SCHEMAS(m) {
  // -> (out, lse). It has no autograd formula, which keeps its dispatch short.
  m.def("attn_fwd(Tensor q, Tensor k, Tensor v" ATTENTION_OPTIONS ") -> (Tensor, Tensor)");

  // -> (out, lse, row_stats, out_residual). The last two serve attn_bwd alone. row_stats is
  // (batch, heads, Sq, 2): each row's maximum and log-sum, kept apart because their sum loses the
  // log-sum when logits are huge. out_residual is uint8 (batch, heads, ceil(v_dim / 32), Sq, 32): more bits
  // of out.
  m.def("attn_fwd_train(Tensor q, Tensor k, Tensor v" ATTENTION_OPTIONS
        ", bool deterministic, bool precise_grad) -> (Tensor, Tensor, Tensor, Tensor)");

  // -> (dq, dk, dv, dbias, dsink_logits).
  m.def(
      "attn_bwd(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor row_stats, "
      "Tensor out_residual" ATTENTION_OPTIONS
      ", bool deterministic, bool precise_grad, bool bias_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

  // The same three for packed sequences. Tensors are a batch of one, (1, tokens, heads, dim), except that
  // alibi_slopes may have a row for each sequence. mask and bias are None and heads_first is false.
  m.def("attn_varlen_fwd(Tensor q, Tensor k, Tensor v" PACKED_OPTIONS ") -> (Tensor, Tensor)");
  m.def("attn_varlen_fwd_train(Tensor q, Tensor k, Tensor v" PACKED_OPTIONS
        ", bool deterministic, bool precise_grad) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "attn_varlen_bwd(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, "
      "Tensor row_stats, Tensor out_residual" PACKED_OPTIONS
      ", bool deterministic, bool precise_grad, bool bias_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

  // Checks offsets that are on the host, and returns them on `device`.
  m.def("packed_offsets(Tensor offsets, str name, SymInt tokens, Device device) -> Tensor");

  // Raises the wrong index that a kernel has recorded by now, if there is one.
  m.def("raise_wrong_index() -> ()");
}
