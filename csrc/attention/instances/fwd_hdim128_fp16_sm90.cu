// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/decode_launch.cuh"
#include "attention/sm90/eight_bit_launch.cuh"
#include "attention/sm90/forward_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    sm90::register_forward<DType::kFloat16, 128, 128>(),
    sm90::register_eight_bit<DType::kFloat16, 128, 128>(),
    mma::register_decode<Family::kSm90, DType::kFloat16, 128, 128>(),
};
}  // namespace flash_ext::attention
