// What a CTA is given: its shared memory and its block.
#pragma once

#include "attention/model/schedule.h"
#include "attention/plan/family.h"
#include "common/launch.cuh"

namespace flash_ext::attention::mma {

template <class Config, class Shared>
FLASH_EXT_DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= shared_memory_limit(Config::kFamily));
  extern __shared__ __align__(128) char mma_shared_bytes[];
  return *reinterpret_cast<Shared*>(mma_shared_bytes);
}

template <class Config>
FLASH_EXT_DEVICE Tile tile_at(const Block& block, int position) {
  if constexpr (Config::kTier == Tier::kPlain) return {position, false};
  return block.gaps.tile_at<Config::kTiles.cols>(position);
}

// The block stays in shared memory, since the registers are all taken. So does whatever `prepare` writes,
// which one thread calls once the block is known. Returns whether there is a block.
template <class Config, bool kFlexible = false, class Prepare>
FLASH_EXT_DEVICE bool find_block(const Schedule& schedule, Block& block, Prepare prepare) {
  wait_for_earlier_kernels();
  if (schedule.is_idle()) return false;
  if (threadIdx.x == 0) {
    schedule.find<Config::kTiles.rows(), Config::kTiles.cols, kFlexible>(blockIdx.x, block);
    prepare();
  }
  __syncthreads();  // Everyone waits for that thread.
  return block.exists();
}

}  // namespace flash_ext::attention::mma
