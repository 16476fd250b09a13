// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#include "attention/sm90/backward_launch.cuh"

namespace flash_ext::attention {
static const Registration kRegistrations[] = {
    sm90::register_backward<DType::kFloat16, 96, 96>(),
};
}  // namespace flash_ext::attention
