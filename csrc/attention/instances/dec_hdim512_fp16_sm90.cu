// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/decode_launch.cuh"

namespace flash_ext::attention {
static const Registration kSm90 = mma::register_decode<Family::kSm90, DType::kFloat16, 512, 512>();
}  // namespace flash_ext::attention
