// Schema of the RoPE op. With `transposed` it is its own backward. The output is contiguous.
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  m.def(
      "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool full_tables, bool transposed) -> "
      "Tensor");
}
