// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/mma/decode_launch.cuh"

namespace flash_ext::attention {
static const Registration kSm80 = mma::register_decode<Family::kSm80, DType::kBFloat16, 512, 512>();
static const Registration kSm86 = mma::register_decode<Family::kSm86, DType::kBFloat16, 512, 512>();
}  // namespace flash_ext::attention
