// Schemas of the INT4 ops. A group_size of 0 is a whole row. Outputs are contiguous.
#include "bindings/namespace.h"

FLASH_EXT_SCHEMAS(m) {
  // -> (packed, scale, offset). When symmetric, offset has shape (0,).
  m.def("quantize_int4(Tensor x, int group_size, bool symmetric) -> (Tensor, Tensor, Tensor)");

  // padding is the number of unused codes in a row's last word. Unlike the width, it leaves shapes dynamic.
  m.def(
      "dequantize_int4(Tensor packed, Tensor scale, Tensor? offset, int padding, int group_size, "
      "ScalarType dtype) -> Tensor");

  // The weight has x's width. The first op chooses between unpacking it and the second, which is the kernel.
  m.def(
      "int4_linear(Tensor x, Tensor? bias, Tensor packed, Tensor scale, Tensor? offset, int group_size) -> "
      "Tensor");
  m.def(
      "int4_linear_fused(Tensor x, Tensor? bias, Tensor packed, Tensor scale, Tensor? offset, int "
      "group_size) -> Tensor");
}
