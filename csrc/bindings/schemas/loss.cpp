// Schemas of the head and its loss. A `softcap` of 0 is off. A gradient that is not wanted has no elements.
#include "bindings/namespace.h"

#define FLASH_EXT_LOSS_OPTIONS "int ignore_index, float label_smoothing, float softcap, float scale"
#define FLASH_EXT_HEAD_ARGUMENTS \
  "ScalarType dtype, bool hidden_grad, bool weight_grad, bool bias_grad, " FLASH_EXT_LOSS_OPTIONS

FLASH_EXT_SCHEMAS(m) {
  // These two are loops in Python, on every device. `dtype` is that of the products.
  // -> (the tokens' losses or their sum; for a sum, the unscaled fp32 gradients of hidden, weight and bias;
  // rows) With few tokens, the logits' gradient takes the place of the weight's, and `rows` has each row's
  // token or -1.
  m.def(
      "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, bool "
      "summed, " FLASH_EXT_HEAD_ARGUMENTS ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

  // It makes the logits again unless it is given the sums that forward returned. -> (dhidden, dweight, dbias)
  m.def(
      "linear_cross_entropy_bwd(Tensor dloss, Tensor hidden, Tensor weight, Tensor? bias, Tensor target, "
      "Tensor? hidden_sums, Tensor? weight_sums, Tensor? bias_sums, Tensor rows, " FLASH_EXT_HEAD_ARGUMENTS
      ") -> (Tensor, Tensor, Tensor)");

  // As CrossEntropy in loss/loss.h. -> losses
  m.def(
      "cross_entropy_rows(Tensor(a!) logits, Tensor target, Tensor? gains, int words, "
      "int first_token, " FLASH_EXT_LOSS_OPTIONS ") -> Tensor");

  m.def("scale_sums(Tensor sums, Tensor factor, ScalarType dtype) -> Tensor");
}
