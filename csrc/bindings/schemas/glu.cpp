// Schemas of the gated linear units. `activation` is a value of Activation. Outputs are contiguous.
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  m.def("glu(Tensor gate, Tensor up, int activation) -> Tensor");

  // -> (dgate, dup)
  m.def("glu_bwd(Tensor dout, Tensor gate, Tensor up, int activation) -> (Tensor, Tensor)");
}
