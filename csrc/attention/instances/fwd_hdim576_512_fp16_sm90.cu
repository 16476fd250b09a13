// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/sm90/forward_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    sm90::register_forward<DType::kFloat16, 576, 512>(),
};
}  // namespace flash_ext::attention
