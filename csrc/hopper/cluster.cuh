// Stores into the shared memory of another CTA of the cluster, which a barrier there counts.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

namespace flash_ext {

// The counterpart of an object in this CTA's shared memory.
FLASH_EXT_DEVICE uint32_t address_in_cta(uint32_t cta, const void* own) {
  return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), cta);
}

FLASH_EXT_DEVICE void send_piece(uint4 piece, uint32_t place, uint32_t landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(place), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w), "r"(landed)
      : "memory");
}

// Where a warp gets sums from a warp in another CTA: all their columns, or one part of this width.
template <int kWidth>
struct SumsInbox {
  static constexpr int kPieces = kWidth / 8;

  uint4 pieces[kPieces][32];

  // To the counterparts of this inbox and of `landed`.
  template <class Sums>
  FLASH_EXT_DEVICE void send(const Sums& sums, uint32_t cta, const Barrier& landed, int part = 0) const {
    // With an address of its own, each store would wait for the one before to have read that register.
    const uint32_t first = address_in_cta(cta, &pieces[0][threadIdx.x % 32]),
                   barrier = address_in_cta(cta, &landed);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto [a, b, c, d] = sums.blocks[0][part * kPieces + piece];
      send_piece({__float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d)},
                 first + piece * sizeof(pieces[0]), barrier);
    }
  }

  template <class Sums>
  FLASH_EXT_DEVICE void add_to(Sums& sums, int part = 0) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const float4 other = reinterpret_cast<const float4&>(pieces[piece][threadIdx.x % 32]);
      auto& [a, b, c, d] = sums.blocks[0][part * kPieces + piece];
      a += other.x, b += other.y, c += other.z, d += other.w;
    }
  }
};

}  // namespace flash_ext
