// Schemas of merge_attn. Every lse is fp32. It has the shape of an out without its last dimension, and unless
// `heads_first`, with the two before that swapped. Outputs are contiguous.
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  // -> (out, lse)
  m.def("merge_attn(Tensor[] outs, Tensor[] lses, bool heads_first) -> (Tensor, Tensor)");

  // -> (douts, dlses), each with the parts along a new first dimension
  m.def(
      "merge_attn_bwd(Tensor dout, Tensor? dlse, Tensor[] outs, Tensor[] lses, bool heads_first) "
      "-> (Tensor, Tensor)");
}
