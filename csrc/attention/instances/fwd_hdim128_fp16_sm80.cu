// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/decode_launch.cuh"
#include "attention/mma/forward_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    mma::register_forward<Family::kSm80, DType::kFloat16, 128, 128>(),
    mma::register_forward<Family::kSm86, DType::kFloat16, 128, 128>(),
    mma::register_decode<Family::kSm80, DType::kFloat16, 128, 128>(),
    mma::register_decode<Family::kSm86, DType::kFloat16, 128, 128>(),
};
}  // namespace flash_ext::attention
