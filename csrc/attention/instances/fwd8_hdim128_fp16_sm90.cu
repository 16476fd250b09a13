// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/sm90/eight_bit_launch.cuh"

namespace flash_ext::attention {
static const Registration kInstance = sm90::register_eight_bit<DType::kFloat16, 128, 128>();
}  // namespace flash_ext::attention
