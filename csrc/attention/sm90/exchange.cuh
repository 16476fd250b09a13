// How the two CTAs of a cluster, which each have a slice of a wide head's channels, tell each other what they
// found. Both take the same blocks and steps, so every exchange has its counterpart in the other CTA.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

namespace flash_ext::attention::sm90 {

template <int kSlices>
FLASH_EXT_DEVICE int own_slice() {
  return kSlices > 1 ? blockIdx.y : 0;
}

// Where a warp, or a lone thread, gets what its counterpart sends: 16 bytes for each piece and lane.
template <int kPieces, int kLanes>
struct Mailbox {
  uint4 pieces[kPieces][kLanes];
  Barrier full;   // the owner waits here for its counterpart's bytes to land
  Barrier empty;  // and here for its counterpart to have read the last ones that it sent

  FLASH_EXT_DEVICE void init_barriers() { full.init(1), empty.init(kLanes == 1 ? 1 : kArrivalsPerWarp); }
};

// In the kernels that have whole heads.
struct NoMailbox {
  FLASH_EXT_DEVICE void init_barriers() {}
};

template <int kSlices, int kCols>
using ScoreMailbox = std::conditional_t<(kSlices > 1), Mailbox<kCols / 8, 32>, NoMailbox>;
template <int kSlices>
using TicketMailbox = std::conditional_t<(kSlices > 1), Mailbox<1, 1>, NoMailbox>;

// The owner's end of a mailbox.
class Exchange {
 public:
  // By a warp, which must take in its counterpart's scores before it sends again.
  template <int kCols>
  FLASH_EXT_DEVICE void send(const Accumulator<kCols>& scores, Mailbox<kCols / 8, 32>& box) const {
    expect(box, cute::elect_one_sync());
#pragma unroll
    for (int piece = 0; piece < kCols / 8; ++piece) {
      const auto [a, b, c, d] = scores.blocks[0][piece];
      send_piece({__float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d)},
                 box.pieces[piece][threadIdx.x % 32], box.full);
    }
    __syncwarp();  // Or ptxas takes the caller's loop for divergent.
  }

  // The order of two addends plays no part, so both CTAs get the same bits.
  template <int kCols>
  FLASH_EXT_DEVICE void add_received(Accumulator<kCols>& scores, Mailbox<kCols / 8, 32>& box) {
    wait_on(box.full, parity_);
#pragma unroll
    for (int piece = 0; piece < kCols / 8; ++piece) {
      const float4 other = reinterpret_cast<const float4&>(box.pieces[piece][threadIdx.x % 32]);
      auto& [a, b, c, d] = scores.blocks[0][piece];
      a += other.x, b += other.y, c += other.z, d += other.w;
    }
    finish_shared_accesses();
    __syncwarp();
    hand_back(box, kArrivalsPerWarp > 1 || cute::elect_one_sync());
    __syncwarp();
  }

  // By a thread. Both CTAs get the first one's ticket.
  FLASH_EXT_DEVICE int share(int ticket, Mailbox<1, 1>& box) {
    expect(box, true);
    send_piece({static_cast<uint32_t>(ticket), 0, 0, 0}, box.pieces[0][0], box.full);
    wait_on(box.full, parity_);
    if (other_cta() == 0) ticket = box.pieces[0][0].x;
    finish_shared_accesses();
    hand_back(box, true);
    return ticket;
  }

  // A CTA must not end while the other may still arrive on its barrier.
  template <class Box>
  FLASH_EXT_DEVICE void close(Box& box) const {
    wait_on(box.empty, parity_ ^ 1);
  }

  template <int kCols>
  FLASH_EXT_DEVICE void send(const Accumulator<kCols>&, NoMailbox&) const {}
  template <int kCols>
  FLASH_EXT_DEVICE void add_received(Accumulator<kCols>&, NoMailbox&) {}
  FLASH_EXT_DEVICE int share(int ticket, NoMailbox&) { return ticket; }
  FLASH_EXT_DEVICE void close(NoMailbox&) const {}

 private:
  static FLASH_EXT_DEVICE uint32_t other_cta() { return blockIdx.y ^ 1; }

  template <class Box>
  FLASH_EXT_DEVICE void expect(Box& box, bool leads) const {
    wait_on(box.empty, parity_ ^ 1);
    if (leads) box.full.arrive_and_expect_tx(sizeof(box.pieces));
  }

  // To the same places in the other CTA.
  static FLASH_EXT_DEVICE void send_piece(uint4 piece, uint4& place, Barrier& landed) {
    const auto there = [](const void* here) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(here), other_cta());
    };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
        :
        : "r"(there(&place)), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w), "r"(there(&landed))
        : "memory");
  }

  template <class Box>
  FLASH_EXT_DEVICE void hand_back(Box& box, bool arrives) {
    keep_accesses_in_place();
    box.empty.arrive(other_cta(), arrives);
    parity_ ^= 1;
  }

  uint32_t parity_ = 0;
};

}  // namespace flash_ext::attention::sm90
