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

inline constexpr KernelRow kKernelTable[] = {
    {{64, 64}, Pass::kBackward, 75, true, false},
    {{64, 64}, Pass::kBackward, 80, true, true},
    {{64, 64}, Pass::kBackward, 90, true, true},
    {{64, 64}, Pass::kDecode, 75, true, false},
    {{64, 64}, Pass::kDecode, 80, true, true},
    {{64, 64}, Pass::kDecode, 90, true, true},
    {{64, 64}, Pass::kForward, 75, true, false},
    {{64, 64}, Pass::kForward, 80, true, true},
    {{64, 64}, Pass::kForward, 90, true, true},
    {{64, 64}, Pass::kShort, 80, true, true},
    {{64, 64}, Pass::kShort, 90, true, true},
    {{96, 96}, Pass::kBackward, 75, true, false},
    {{96, 96}, Pass::kBackward, 80, true, true},
    {{96, 96}, Pass::kBackward, 90, true, true},
    {{96, 96}, Pass::kDecode, 75, true, false},
    {{96, 96}, Pass::kDecode, 80, true, true},
    {{96, 96}, Pass::kDecode, 90, true, true},
    {{96, 96}, Pass::kForward, 75, true, false},
    {{96, 96}, Pass::kForward, 80, true, true},
    {{96, 96}, Pass::kForward, 90, true, true},
    {{96, 96}, Pass::kShort, 80, true, true},
    {{96, 96}, Pass::kShort, 90, true, true},
    {{128, 128}, Pass::kBackward, 75, true, false},
    {{128, 128}, Pass::kBackward, 80, true, true},
    {{128, 128}, Pass::kBackward, 90, true, true},
    {{128, 128}, Pass::kDecode, 75, true, false},
    {{128, 128}, Pass::kDecode, 80, true, true},
    {{128, 128}, Pass::kDecode, 90, true, true},
    {{128, 128}, Pass::kForward, 75, true, false},
    {{128, 128}, Pass::kForward, 80, true, true},
    {{128, 128}, Pass::kForward, 90, true, true},
    {{128, 128}, Pass::kShort, 80, true, true},
    {{128, 128}, Pass::kShort, 90, true, true},
    {{192, 128}, Pass::kBackward, 75, true, false},
    {{192, 128}, Pass::kBackward, 80, true, true},
    {{192, 128}, Pass::kBackward, 90, true, true},
    {{192, 128}, Pass::kDecode, 75, true, false},
    {{192, 128}, Pass::kDecode, 80, true, true},
    {{192, 128}, Pass::kDecode, 90, true, true},
    {{192, 128}, Pass::kForward, 75, true, false},
    {{192, 128}, Pass::kForward, 80, true, true},
    {{192, 128}, Pass::kForward, 90, true, true},
    {{192, 192}, Pass::kBackward, 75, true, false},
    {{192, 192}, Pass::kBackward, 80, true, true},
    {{192, 192}, Pass::kBackward, 90, true, true},
    {{192, 192}, Pass::kDecode, 75, true, false},
    {{192, 192}, Pass::kDecode, 80, true, true},
    {{192, 192}, Pass::kDecode, 90, true, true},
    {{192, 192}, Pass::kForward, 75, true, false},
    {{192, 192}, Pass::kForward, 80, true, true},
    {{192, 192}, Pass::kForward, 90, true, true},
    {{256, 256}, Pass::kBackward, 75, true, false},
    {{256, 256}, Pass::kBackward, 80, true, true},
    {{256, 256}, Pass::kBackward, 90, true, true},
    {{256, 256}, Pass::kDecode, 75, true, false},
    {{256, 256}, Pass::kDecode, 80, true, true},
    {{256, 256}, Pass::kDecode, 90, true, true},
    {{256, 256}, Pass::kForward, 75, true, false},
    {{256, 256}, Pass::kForward, 80, true, true},
    {{256, 256}, Pass::kForward, 90, true, true},
};
// clang-format on

}  // namespace flash_ext::attention
