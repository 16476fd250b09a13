// Schemas of the gated linear units. `activation` is a value of Activation. Outputs are contiguous.
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  m.def("glu(Tensor gate, Tensor up, int activation) -> Tensor");

  // -> (dgate, dup)
  m.def("glu_bwd(Tensor dout, Tensor gate, Tensor up, int activation) -> (Tensor, Tensor)");

  // The same for matrices. It overwrites dout, which is contiguous, with the result of glu.
  m.def("glu_bwd_and_out(Tensor(a!) dout, Tensor gate, Tensor up, int activation) -> (Tensor, Tensor)");

  // x + branch * gate, in x's type. The gate broadcasts against x's leading dimensions. It has no gradient.
  m.def("add_gated(Tensor x, Tensor branch, Tensor gate) -> Tensor");
}
