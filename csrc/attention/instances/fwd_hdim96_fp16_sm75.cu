// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/forward_launch.cuh"

namespace flash_ext::attention {
static const Registration kSm75 = mma::register_forward<Family::kSm75, DType::kFloat16, 96, 96>();
}  // namespace flash_ext::attention
