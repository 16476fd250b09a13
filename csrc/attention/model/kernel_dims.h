// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.
#pragma once

#include "attention/model/head_dims.h"

namespace flash_ext::attention {

// clang-format off
inline constexpr HeadDims kKernelHeadDims[] = {
    {64, 64},
    {96, 96},
    {128, 128},
    {192, 128},
    {192, 192},
    {256, 256},
};
// clang-format on

}  // namespace flash_ext::attention
