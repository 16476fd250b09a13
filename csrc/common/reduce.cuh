// Reductions over a team: the blockDim.x threads that share a row. A block holds blockDim.y teams.
#pragma once

#include "common/integer.h"
#include "common/vector.cuh"

namespace flash_ext {

constexpr int kWarpSize = 32;

// The shape of a block of about `block_threads` threads with at least `lanes` in each team. A team is a
// power of two within a warp, or whole warps; a block is whole warps.
inline dim3 team_block(int lanes, int block_threads) {
  int size = 1;
  while (size < min_of(lanes, kWarpSize)) size *= 2;
  size = round_up(lanes, size);
  return dim3(size, max_of(round_up(block_threads, kWarpSize) / size, 1));
}

struct Sum {
  static constexpr float kIdentity = 0.0f;
  static FLASH_EXT_DEVICE float combine(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -INFINITY;
  static FLASH_EXT_DEVICE float combine(float a, float b) { return fmaxf(a, b); }
};

// Over aligned runs of `lanes` lanes, a power of two.
template <class Op, int kCount>
FLASH_EXT_DEVICE Floats<kCount> across_lanes(Floats<kCount> values, unsigned lanes) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = Op::combine(values[i], __shfl_xor_sync(0xffffffffu, values[i], distance));
    }
  }
  return values;
}

// Every thread of the block must make every call. Each gets its team's result, combined in a fixed order.
class TeamReducer {
 public:
  // With barriers of their own, teams can drift apart and cover for each other's waits. But a block then
  // reserves all 16 barriers, of which an SM has few.
  FLASH_EXT_DEVICE explicit TeamReducer(bool own_barriers = false) : own_barriers_(own_barriers) {}

  template <class Op, int kCount>
  FLASH_EXT_DEVICE Floats<kCount> reduce(Floats<kCount> values) {
    if (blockDim.x <= kWarpSize) return across_lanes<Op>(values, blockDim.x);

    // Calls alternate between two buffers. A warp can write to a buffer again only after the barrier of the
    // call in between, which all readers of that buffer have then reached.
    __shared__ Floats<kCount> buffers[2][kWarpSize];
    const unsigned warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    Floats<kCount>* of_warp = buffers[turn_ ^= 1] + threadIdx.y * warps;
    values = across_lanes<Op>(values, kWarpSize);
    if (lane == 0) of_warp[threadIdx.x / kWarpSize] = values;
    if (own_barriers_) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.y), "r"(blockDim.x) : "memory");
    } else {
      __syncthreads();
    }
    const auto across_warps = [&](unsigned lanes) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = lane % lanes < warps ? of_warp[lane % lanes][i] : Op::kIdentity;
      return across_lanes<Op>(values, lanes);
    };
    return warps <= 4 ? across_warps(4) : across_warps(kWarpSize);
  }

  FLASH_EXT_DEVICE float sum(float value) { return reduce<Sum>(Floats<1>{value})[0]; }

 private:
  const bool own_barriers_;
  int turn_ = 0;
};

}  // namespace flash_ext
