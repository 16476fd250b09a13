// The residual: a byte for each element of the output, with seven more bits of it than its type holds.
// Backward needs them for rowsum(dO * O), whose error dQ multiplies by the keys.
//
// It is laid out for forward's stores, as (batch, head, group of 32 channels, query, 32). Of those 32 bytes,
// each of the four threads that share a row writes its own eight.
#pragma once

#include "attention/model/params.h"
#include "common/fragment.cuh"

namespace flash_ext::attention {

// Shifted left by this, an fp32 starts with the last bit that kType keeps. That first byte is the residual.
// Sharing a bit with the rounded value tells whether it was rounded up or down, even from a tie.
template <DType kType>
inline constexpr int kResidualShift = kType == DType::kBFloat16 ? 15 : 18;

// Both strides count a thread's eight bytes.
inline constexpr int kResidualRowStride = 4;

FLASH_EXT_DEVICE int64_t residual_group_stride(const Problem& problem) {
  return int64_t{kResidualRowStride} * problem.seqlen_q();
}

// The eight bytes that `thread` has in the first group of a row.
FLASH_EXT_DEVICE uint2* residual_of(const Params& params, int origin, int head, int row, int thread) {
  const Problem& problem = params.problem;
  const int64_t matrix = problem.packed ? head : int64_t{origin} * problem.heads_q + head;
  const int64_t first_row = matrix * residual_groups(problem) * problem.seqlen_q();
  return reinterpret_cast<uint2*>(params.out_residual) +
         ((first_row + (problem.packed ? origin + row : row)) * kResidualRowStride + thread);
}

// Of this thread's four values from (r, c) on. Two at a time, in the halves of a word, are shifted and
// rounded.
template <DType kType, class Values>
FLASH_EXT_DEVICE uint32_t residual_word(const Values& values, int r, int c) {
  constexpr int kShift = kResidualShift<kType>;
  constexpr uint32_t kTwoBytesOfEach = kShift / 8 == 1 ? 0x6521 : 0x5410, kHalfOfLastBits = 0x00800080;
  const auto in_odd_bytes = [&](int i) {
    const uint32_t first = __float_as_uint(values(r, c + i)), second = __float_as_uint(values(r, c + i + 1));
    return (__byte_perm(first, second, kTwoBytesOfEach) << kShift % 8) + kHalfOfLastBits;
  };
  return __byte_perm(in_odd_bytes(0), in_odd_bytes(2), 0x7531);
}

// The same for four adjacent channels, which are a pair of each of two threads.
template <DType kType>
FLASH_EXT_DEVICE void store_residual_of_four(const float (&values)[4], const Params& params, int origin,
                                             int head, int query, int channel) {
  const uint32_t word = residual_word<kType>([&](int, int c) { return values[c]; }, 0, 0);
  const int group = channel / kResidualGroup, piece = channel % kResidualGroup / 8;
  uint2* const first = residual_of(params, origin, head, query, channel % 8 / 2) +
                       group * residual_group_stride(params.problem);
  reinterpret_cast<uint16_t*>(first)[piece] = word;
  reinterpret_cast<uint16_t*>(first + 1)[piece] = word >> 16;
  // Backward reads whole groups, so the last piece clears those after it.
  if (channel / 8 + 1 != params.problem.dims.v / 8) return;
#pragma unroll 1
  for (int later = piece + 1; later < kResidualGroup / 8; ++later)
    reinterpret_cast<uint16_t*>(first)[later] = reinterpret_cast<uint16_t*>(first + 1)[later] = 0;
}

// From two rounded values and two bytes of `bytes`, the first of which is byte kFirst.
template <DType kType, int kFirst>
FLASH_EXT_DEVICE float2 restore_pair(uint32_t rounded, uint32_t bytes) {
  const auto restore = [&](float value, int byte) {
    constexpr int kShift = kResidualShift<kType>;
    const uint32_t bits = __float_as_uint(value), in_top_byte = __byte_perm(bytes, 0, byte << 12 | 0x444);
    const float restored =
        __uint_as_float(bits + (static_cast<int>(in_top_byte - (bits << kShift)) >> kShift));
    // Below fp16's normal numbers, rounding takes more bits than the residual brings back.
    return kType == DType::kFloat16 && fabsf(value) <= 0x1p-14f ? value : restored;
  };
  const float2 values = unpack_pair<kType>(rounded);
  return {restore(values.x, kFirst), restore(values.y, kFirst + 1)};
}

inline constexpr int kChannelsPerPiece = 8;

FLASH_EXT_DEVICE uint4 piece_or_zero(const uint16_t* row, int channel, int width) {
  return channel < width ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
}

// Eight adjacent channels of the output. Four adjacent lanes hold a group, each with the bytes that it would
// have written in forward.
struct OutputPiece {
  uint4 rounded;
  uint2 residual;

  // By the whole warp.
  template <DType kType>
  FLASH_EXT_DEVICE float dot(uint4 other, bool has_residual) const {
    float2 own[] = {unpack_pair<kType>(rounded.x), unpack_pair<kType>(rounded.y),
                    unpack_pair<kType>(rounded.z), unpack_pair<kType>(rounded.w)};
    if (has_residual) {
      const auto [even_pairs, odd_pairs] = bytes_of_own_channels();
      own[0] = restore_pair<kType, 0>(rounded.x, even_pairs);
      own[1] = restore_pair<kType, 0>(rounded.y, odd_pairs);
      own[2] = restore_pair<kType, 2>(rounded.z, even_pairs);
      own[3] = restore_pair<kType, 2>(rounded.w, odd_pairs);
    }
    const auto of_pair = [&](int pair, uint32_t word) {
      const float2 values = unpack_pair<kType>(word);
      return fmaf(own[pair].x, values.x, own[pair].y * values.y);
    };
    return (of_pair(0, other.x) + of_pair(1, other.y)) + (of_pair(2, other.z) + of_pair(3, other.w));
  }

 private:
  // Lane i loaded pair i of each of the four pieces, and needs all four pairs of piece i.
  FLASH_EXT_DEVICE uint2 bytes_of_own_channels() const {
    const bool upper = threadIdx.x & 2, odd = threadIdx.x & 1;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? residual.x : residual.y, 2);
    const uint32_t low = upper ? received : residual.x, high = upper ? residual.y : received;
    const uint32_t own = __byte_perm(low, high, odd ? 0x7632 : 0x5410);
    const uint32_t others = __shfl_xor_sync(kWholeWarp, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
    return {odd ? others : own, odd ? own : others};
  }
};

}  // namespace flash_ext::attention
