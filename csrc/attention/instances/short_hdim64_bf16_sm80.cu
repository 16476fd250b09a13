// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/short_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    mma::register_short<Family::kSm80, DType::kBFloat16, 64, 64>(),
    mma::register_short<Family::kSm86, DType::kBFloat16, 64, 64>(),
};
}  // namespace flash_ext::attention
