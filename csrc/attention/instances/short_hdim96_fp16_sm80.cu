// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/short_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    mma::register_short<Family::kSm80, DType::kFloat16, 96, 96>(),
    mma::register_short<Family::kSm86, DType::kFloat16, 96, 96>(),
};
}  // namespace flash_ext::attention
