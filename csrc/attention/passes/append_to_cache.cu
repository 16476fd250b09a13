// A warp appends one head of one token: its key or its value.
#include "attention/passes/cache_passes.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "int4/format.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kWarps = 4;

// A lane makes one word of codes, so a warp spans the widest head.
template <DType kType>
FLASH_EXT_DEVICE void quantize_head(const Appended& side, Place from, Place to, int head) {
  const int first = threadIdx.x * kVectorSize, count = min(side.width - first, kVectorSize);
  const Vector values =
      make_vector([&](int i) { return i < count ? widen(side.tokens(from, head, first + i), kType) : 0.f; });
  Floats<2> bounds = {-INFINITY, -INFINITY};
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    if (i < count) widen_bounds(bounds, values[i], values[i]);
  }
  const int group_size = 1 << side.group_shift;
  bounds = across_lanes<Max>(bounds, group_size / kVectorSize);
  if (count <= 0) return;

  GroupCoding coding = coding_for(-bounds[0], bounds[1], false, kType);
  coding.scale = unpack_pair<kType>(pack_pair<kType>(coding.scale, 0.f)).x;
  side.words(to, head, threadIdx.x) = encode(values, coding) & ~0u >> (kVectorSize - count) * kCodeBits;
  if (first % group_size != 0) return;
  store_parameter(&side.scale(to, head, first / group_size), 0, kType, coding.scale);
  store_parameter(&side.offset(to, head, first / group_size), 0, kType, coding.offset);
}

template <DType kType>
__global__ void append_kernel(const __grid_constant__ AppendParams params) {
  const int index = blockIdx.x * kWarps + threadIdx.y, head = index % params.heads;
  const Place from{index / params.heads / params.tokens, index / params.heads % params.tokens};
  const Appended& side = params.k_and_v[blockIdx.y];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (from.page >= params.batch) return;

  const int64_t slot = int64_t{params.lengths[from.page]} + from.row;
  if (slot < 0 || slot >= params.capacity) return;
  const auto [entry, row] = params.pages.find(from.page, static_cast<int>(slot));
  const Place to{params.pages.table != nullptr ? params.pages.table[entry] : from.page, row};
  if (to.page < 0 || to.page >= params.pages.count) return;

  if (side.words.data != nullptr) return quantize_head<kType>(side, from, to, head);
  for (int channel = threadIdx.x; channel < side.width; channel += kWarpSize) {
    side.rows(to, head, channel) = side.tokens(from, head, channel);
  }
}

}  // namespace

Status append_to_cache(const AppendParams& params, cudaStream_t stream) {
  const LaunchShape shape{dim3(ceil_div(params.batch * params.tokens * params.heads, kWarps), 2),
                          dim3(kWarpSize, kWarps)};
  return with_half_type(params.dtype, [&](auto type) {
    return launch<append_kernel<decltype(type)::value>>(shape, stream, params);
  });
}

}  // namespace flash_ext::attention
