// Schemas of the norm ops. Python validates the arguments first. Every output is contiguous, and one that was
// not asked for has shape (0,).
#include "bindings/namespace.h"

#define RMS_NORM_OPTIONS \
  "Tensor? weight, float eps, float weight_offset, bool round_before_weight, ScalarType? out_dtype"

FLASH_EXT_SCHEMAS(m) {
  m.def("rms_norm(Tensor x, " RMS_NORM_OPTIONS ") -> Tensor");

  // The same without an autograd formula, which keeps its dispatch short.
  m.def("rms_norm_no_grad(Tensor x, " RMS_NORM_OPTIONS ") -> Tensor");

  // -> (out, sum)
  m.def("add_rms_norm(Tensor x, Tensor residual, " RMS_NORM_OPTIONS ") -> (Tensor, Tensor)");

  // -> (dx, dweight, dx as copy_dtype). For add_rms_norm, x is the sum. copy_dtype needs dsum.
  m.def(
      "rms_norm_bwd(Tensor dout, Tensor? dsum, Tensor x, Tensor? weight, float eps, float weight_offset, "
      "bool weight_grad, ScalarType? copy_dtype) -> (Tensor, Tensor, Tensor)");

  m.def("layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, ScalarType? out_dtype) -> Tensor");

  // -> (dx, dweight, dbias). The last is computed when bias_dtype is given.
  m.def(
      "layer_norm_bwd(Tensor dout, Tensor x, Tensor? weight, float eps, bool weight_grad, ScalarType? "
      "bias_dtype) "
      "-> (Tensor, Tensor, Tensor)");

  // scale and shift have one shape.
  m.def("ada_norm(Tensor x, Tensor scale, Tensor shift, float eps, bool centered) -> Tensor");

  // -> (dx, dscale, dshift). The last two are computed when shift_dtype is given.
  m.def(
      "ada_norm_bwd(Tensor dout, Tensor x, Tensor scale, float eps, bool centered, ScalarType? shift_dtype) "
      "-> (Tensor, Tensor, Tensor)");
}
