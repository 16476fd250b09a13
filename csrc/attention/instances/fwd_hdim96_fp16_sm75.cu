// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/decode_launch.cuh"
#include "attention/mma/forward_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    mma::register_forward<Family::kSm75, DType::kFloat16, 96, 96>(),
    mma::register_decode<Family::kSm75, DType::kFloat16, 96, 96>(),
};
}  // namespace flash_ext::attention
