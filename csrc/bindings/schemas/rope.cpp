// Schemas of the RoPE ops. With `transposed`, rope is its own backward. Every output is contiguous.
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  m.def(
      "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool full_tables, bool transposed) -> "
      "Tensor");

  // rope(rms_norm(x)) for x = q and k. A row holds `heads` heads, which are rotated by the same tables.
  m.def(
      "qk_norm_rope(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float "
      "eps, "
      "float weight_offset, bool round_before_weight, bool interleaved, bool full_tables, int heads) -> "
      "(Tensor, Tensor)");
}
