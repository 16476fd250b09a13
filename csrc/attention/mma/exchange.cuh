// A CTA has a team of warps for each slice of a wide head's channels. The teams run the same code, each on
// shared memory of its own, and meet where they add up their partial scores.
#pragma once

#include "attention/mma/cta.cuh"
#include "attention/plan/mma_tiles.h"
#include "common/fragment.cuh"

namespace flash_ext::attention::mma {

template <class Config>
FLASH_EXT_DEVICE int own_slice() {
  return Config::kTiles.slices > 1 ? threadIdx.y : 0;
}

template <class Config, class Shared>
FLASH_EXT_DEVICE Shared& shared_of_slice() {
  return shared_memory<Config, Shared[Config::kTiles.slices]>()[own_slice<Config>()];
}

template <class Config, class Shared>
LaunchShape launch_shape(int ctas) {
  constexpr Tiles kTiles = Config::kTiles;
  return {dim3(ctas), dim3(kTiles.threads(), kTiles.slices), kTiles.slices * sizeof(Shared)};
}

// A member of a team's `Shared`. It serves once a step, so the step's barriers keep the next write after the
// other team's read.
template <class Config, bool kSliced = (Config::kTiles.slices > 1)>
class PartialScores {
 public:
  using Scores = Fragment<16, Config::kTiles.cols>;

  // The order of two addends plays no part, so both teams get the same bits.
  template <class Shared>
  FLASH_EXT_DEVICE void add_other_slice(Scores& scores, const Shared&) {
    const auto& other = *reinterpret_cast<const PartialScores*>(
        reinterpret_cast<const char*>(this) + (threadIdx.y == 0 ? 1 : -1) * int{sizeof(Shared)});
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto [a, b, c, d] = scores.blocks[0][piece];
      pieces_[piece][threadIdx.x] = {a, b, c, d};
    }
    __syncthreads();  // Each warp waits for the one that has its rows in the other team.
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const float4 theirs = other.pieces_[piece][threadIdx.x];
      auto& [a, b, c, d] = scores.blocks[0][piece];
      a += theirs.x, b += theirs.y, c += theirs.z, d += theirs.w;
    }
  }

 private:
  static constexpr int kPieces = Config::kTiles.cols / 8;

  float4 pieces_[kPieces][Config::kTiles.threads()];
};

template <class Config>
struct PartialScores<Config, false> {
  template <class Scores, class Shared>
  FLASH_EXT_DEVICE void add_other_slice(Scores&, const Shared&) {}
};

}  // namespace flash_ext::attention::mma
