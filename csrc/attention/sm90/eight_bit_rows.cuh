// What the two passes before the 8-bit forward kernel share. A CTA takes 128 rows of one head, and each of
// its threads eight channels of eight rows.
#pragma once

#include "attention/model/forward_params.h"
#include "attention/model/schedule.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace flash_ext::attention::sm90::coding {

inline constexpr int kRows = 128, kThreads = 256;
inline constexpr int kOwn = 8;  // rows and channels
inline constexpr int kLanesPerRow = kCodeChannels / kOwn;

enum Operand { kQueries, kKeys, kValues, kOperandCount };

using Channels = Floats<kOwn>;

// Zeros if `row` is null or has no such channels.
FLASH_EXT_DEVICE uint4 read_piece(const uint16_t* row, int channel, int width) {
  return row != nullptr && channel < width ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
}

template <DType kType>
FLASH_EXT_DEVICE Channels widened(uint4 piece) {
  const float2 a = unpack_pair<kType>(piece.x), b = unpack_pair<kType>(piece.y),
               c = unpack_pair<kType>(piece.z), d = unpack_pair<kType>(piece.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

// Whether a mask that is the same for all queries hides a key from every head of its group. Such a key is
// padding, which may hold anything and must not reach a scale.
FLASH_EXT_DEVICE bool is_masked(const Params& params, int sequence, int kv_head, int key) {
  const ScoreTensor& mask = params.options.mask;
  if (mask.data == nullptr) return false;
  const int group = params.problem.group_size();
  const uint8_t* entry = static_cast<const uint8_t*>(mask.data) + sequence * mask.batch_stride +
                         kv_head * group * mask.head_stride + key * mask.key_stride;
  bool seen = *entry != 0;
  for (int member = 1; mask.head_stride != 0 && member < group; ++member)
    seen |= entry[member * mask.head_stride] != 0;
  return !seen;
}

}  // namespace flash_ext::attention::sm90::coding
