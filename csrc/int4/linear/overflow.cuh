// Near the end of a type's range the fused kernels' arithmetic overflows where the product itself need not:
// they multiply scales by up to 128, and do not saturate a weight. An overflow always leaves an infinity or a
// NaN in the sum, so such a result is computed again, slowly, from the values that dequantize_int4 gives.
#pragma once

#include "int4/linear/scales.cuh"

namespace flash_ext::linear {

// Notices a sum that is not finite, for one instruction each.
class OverflowWatch {
 public:
  FLASH_EXT_DEVICE void see(float sum) { zero_or_nan_ = fmaf(sum, 0.0f, zero_or_nan_); }
  FLASH_EXT_DEVICE bool saw_any() const { return isnan(zero_or_nan_); }

 private:
  float zero_or_nan_ = 0.0f;
};

// Of x's row `token` and the weight's row `row`.
template <DType kType>
FLASH_EXT_DEVICE float plain_product(const Problem& problem, const Groups& groups, int token, int row) {
  const Int4Rows& weight = problem.weight;
  const int words = problem.sizes.width / kVectorSize;
  const bool symmetric = weight.offset == nullptr;
  float sum = 0.0f;
  // Stopping at a NaN keeps rows of them cheap, which padding may hold.
#pragma unroll 1
  for (int word = 0; word < words && !isnan(sum); ++word) {
    const int64_t group = int64_t{row} * groups.count + groups.of(word * kVectorSize);
    const GroupCoding coding = {load_element(weight.scale, group, weight.dtype),
                                symmetric ? 0.0f : load_element(weight.offset, group, weight.dtype),
                                symmetric ? kSymmetricZeroCode : 0.0f};
    const Vector values =
        decode<float>(weight.packed[int64_t{row} * words + word], coding, largest_finite(kType));
    const uint4 x = static_cast<const uint4*>(problem.x)[int64_t{token} * words + word];
    const uint32_t x_pairs[] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) {
      const float2 left = unpack_pair<kType>(x_pairs[i]),
                   right = unpack_pair<kType>(pack_pair<kType>(values[2 * i], values[2 * i + 1]));
      sum = fmaf(left.y, right.y, fmaf(left.x, right.x, sum));
    }
  }
  return sum;
}

// For a result that this thread has stored.
template <DType kType>
FLASH_EXT_DEVICE void redo_unless_finite(const Problem& problem, const Groups& groups, int token, int row) {
  const int64_t index = int64_t{token} * problem.sizes.outputs + row;
  if (isfinite(load_element(problem.out, index, kType))) return;
  const float bias = problem.bias == nullptr ? 0.0f : load_element(problem.bias, row, kType);
  store_element(problem.out, index, kType, plain_product<kType>(problem, groups, token, row) + bias);
}

}  // namespace flash_ext::linear
