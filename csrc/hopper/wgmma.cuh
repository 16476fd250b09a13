// Asynchronous matrix products by a warpgroup: 64 rows, 16 to each of its four warps.
#pragma once

#include <utility>

#include "hopper/descriptors.cuh"

// The further widths take 56,000 lines. The host's compilers need none of them, and are spared those.
#ifdef __CUDA_ARCH__
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#endif

namespace flash_ext {

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupThreads = 128;

template <int kWidth>
using Accumulator = Fragment<16, kWidth>;
template <DType kType, int kWidth>
using RegisterOperand = PackedFragment<kType, 16, kWidth>;

namespace detail {

// CuTe's 64 x kWidth x 16 instructions, by where the left operand comes from.
template <DType kType, int kWidth, gmma::Major kRightMajor>
struct Instruction;

#define FLASH_EXT_WGMMA(type, name, width)                                                      \
  template <gmma::Major kRightMajor>                                                            \
  struct Instruction<type, width, kRightMajor> {                                                \
    using FromShared = gmma::MMA_64x##width##x16_##name##_SS<gmma::Major::K, kRightMajor>;      \
    using FromTransposed = gmma::MMA_64x##width##x16_##name##_SS<gmma::Major::MN, kRightMajor>; \
    using FromRegisters = gmma::MMA_64x##width##x16_##name##_RS<gmma::Major::K, kRightMajor>;   \
  };
#define FLASH_EXT_WGMMA_WIDTH(width)                 \
  FLASH_EXT_WGMMA(DType::kFloat16, F32F16F16, width) \
  FLASH_EXT_WGMMA(DType::kBFloat16, F32BF16BF16, width)
#ifdef __CUDA_ARCH__
FLASH_EXT_WGMMA_WIDTH(8)
FLASH_EXT_WGMMA_WIDTH(16)
FLASH_EXT_WGMMA_WIDTH(32)
FLASH_EXT_WGMMA_WIDTH(48)
FLASH_EXT_WGMMA_WIDTH(64)
FLASH_EXT_WGMMA_WIDTH(80)
FLASH_EXT_WGMMA_WIDTH(96)
FLASH_EXT_WGMMA_WIDTH(112)
FLASH_EXT_WGMMA_WIDTH(128)
FLASH_EXT_WGMMA_WIDTH(192)
FLASH_EXT_WGMMA_WIDTH(256)
#endif
#undef FLASH_EXT_WGMMA_WIDTH
#undef FLASH_EXT_WGMMA

template <class Op, int kWidth, size_t... kIndex, class... Operands>
FLASH_EXT_DEVICE void issue(Accumulator<kWidth>& result, bool accumulate, std::index_sequence<kIndex...>,
                            Operands... operands) {
  Op::fma(operands..., result.blocks[0][kIndex / 4][kIndex % 4]...,
          accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

template <gmma::Major kMajor, DType kType, int kWidth, int kDepth, class Right>
FLASH_EXT_DEVICE void issue_slices(Accumulator<kWidth>& result, bool accumulate,
                                   const RegisterOperand<kType, kDepth>& left, const Right& right_tile) {
  const auto right = slices_of<kMajor>(right_tile);
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    const uint32_t (&words)[4] = left.blocks[0][slice];
    issue<typename Instruction<kType, kWidth, kMajor>::FromRegisters>(
        result, accumulate || slice > 0, std::make_index_sequence<kWidth / 2>{}, words[0], words[1], words[2],
        words[3], right[slice]);
  }
}

template <gmma::Major kMajor, DType kType, int kWidth, int kDepth, int kPanelWidth, class Right>
FLASH_EXT_DEVICE void issue_slices(Accumulator<kWidth>& result, bool accumulate,
                                   const SharedTile<kType, kWarpgroupRows, kDepth, kPanelWidth>& left_tile,
                                   const Right& right_tile) {
  const auto left = slices_of<gmma::Major::K>(left_tile);
  const auto right = slices_of<kMajor>(right_tile);
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    issue<typename Instruction<kType, kWidth, kMajor>::FromShared>(
        result, accumulate || slice > 0, std::make_index_sequence<kWidth / 2>{}, left[slice], right[slice]);
  }
}

}  // namespace detail

// The compiler does not know that products run on after they are issued. This keeps it from moving work on
// the registers across the point of the call.
template <int kWidth>
FLASH_EXT_DEVICE void pin(Accumulator<kWidth>& accumulator) {
  accumulator.for_each([](float& x, int, int) { cute::warpgroup_fence_operand(x); });
}

template <DType kType, int kWidth>
FLASH_EXT_DEVICE void pin(RegisterOperand<kType, kWidth>& operand) {
#pragma unroll
  for (int i = 0; i < kWidth / 4; ++i) cute::warpgroup_fence_operand(operand.blocks[0][i / 4][i % 4]);
}

// Starts result = left * right^T, as in Q K^T, or adds that to it. `left` is a shared tile or in registers.
template <class Left, DType kType, int kWidth, int kDepth>
FLASH_EXT_DEVICE void start_product(Accumulator<kWidth>& result, const Left& left,
                                    const SharedTile<kType, kWidth, kDepth>& right, bool accumulate = false) {
  cute::warpgroup_arrive();
  detail::issue_slices<gmma::Major::K>(result, accumulate, left, right);
  cute::warpgroup_commit_batch();
}

// The same, where the first columns of `left` are in registers too. Those spare shared memory's bandwidth.
template <DType kType, int kWidth, int kDepth, int kHeld>
FLASH_EXT_DEVICE void start_product(Accumulator<kWidth>& result, const RegisterOperand<kType, kHeld>& held,
                                    const SharedTile<kType, kWarpgroupRows, kDepth>& left,
                                    const SharedTile<kType, kWidth, kDepth>& right) {
  using Op = typename detail::Instruction<kType, kWidth, gmma::Major::K>::FromShared;
  cute::warpgroup_arrive();
  detail::issue_slices<gmma::Major::K>(result, false, held, right);
  const auto lefts = slices_of<gmma::Major::K>(left);
  const auto rights = slices_of<gmma::Major::K>(right);
#pragma unroll
  for (int slice = kHeld / 16; slice < kDepth / 16; ++slice)
    detail::issue<Op>(result, true, std::make_index_sequence<kWidth / 2>{}, lefts[slice], rights[slice]);
  cute::warpgroup_commit_batch();
}

// Starts result += left * right, as in P V.
template <DType kType, int kWidth, int kDepth, int kPanelWidth>
FLASH_EXT_DEVICE void start_accumulation(Accumulator<kWidth>& result, RegisterOperand<kType, kDepth>& left,
                                         const SharedTile<kType, kDepth, kWidth, kPanelWidth>& right) {
  pin(left);
  pin(result);
  cute::warpgroup_arrive();
  detail::issue_slices<gmma::Major::MN>(result, true, left, right);
  cute::warpgroup_commit_batch();
}

// Starts result = the sum of left(i)^T * right(i) over kParts pairs of shared tiles, as in (dS^T)^T K.
template <DType kType, int kParts, int kWidth, class Left, class Right>
FLASH_EXT_DEVICE void start_transposed_product(Accumulator<kWidth>& result, Left left, Right right) {
  using Op = typename detail::Instruction<kType, kWidth, gmma::Major::MN>::FromTransposed;
  cute::warpgroup_arrive();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const auto lefts = slices_of<gmma::Major::MN>(left(part));
    const auto rights = slices_of<gmma::Major::MN>(right(part));
#pragma unroll
    for (int slice = 0; slice < kWarpgroupRows / 16; ++slice) {
      detail::issue<Op>(result, part + slice > 0, std::make_index_sequence<kWidth / 2>{}, lefts[slice],
                        rights[slice]);
    }
  }
  cute::warpgroup_commit_batch();
}

// Waits for `result`. Products finish in order, and the kNewer that were started after it may run on.
template <int kNewer, int kWidth>
FLASH_EXT_DEVICE void wait_for(Accumulator<kWidth>& result) {
  cute::warpgroup_wait<kNewer>();
  pin(result);
}

}  // namespace flash_ext
