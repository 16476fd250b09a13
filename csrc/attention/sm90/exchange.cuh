// How the two CTAs of a cluster, which each have a slice of a wide head's channels, tell each other what they
// found. Both take the same blocks and steps, so every exchange has its counterpart in the other CTA.
#pragma once

#include "hopper/cluster.cuh"

namespace flash_ext::attention::sm90 {

template <int kSlices>
FLASH_EXT_DEVICE int own_slice() {
  return kSlices > 1 ? blockIdx.y : 0;
}

// Where a warp, or a lone thread, gets what its counterpart sends. It reads one part while the next is on its
// way.
template <class Part, int kParts, int kReaders>
struct Mailbox {
  Part parts[kParts];
  Barrier full[kParts];  // the owner waits here for its counterpart's bytes to land
  Barrier empty;         // and here for its counterpart to have read the last ones that it sent

  FLASH_EXT_DEVICE void init_barriers() {
    for (Barrier& barrier : full) barrier.init(1);
    empty.init(kReaders);
  }
};

inline constexpr int kScoreParts = 2;
template <int kCols>
using WarpMailbox = Mailbox<SumsInbox<kCols / kScoreParts>, kScoreParts, kArrivalsPerWarp>;
using ThreadMailbox = Mailbox<uint4, 1, 1>;

// In the kernels that have whole heads.
struct NoMailbox {
  FLASH_EXT_DEVICE void init_barriers() {}
};

template <int kSlices, int kCols>
using ScoreMailbox = std::conditional_t<(kSlices > 1), WarpMailbox<kCols>, NoMailbox>;
template <int kSlices>
using TicketMailbox = std::conditional_t<(kSlices > 1), ThreadMailbox, NoMailbox>;

// The owner's end of a mailbox.
class Exchange {
 public:
  // By a warp, which must take in its counterpart's scores before it sends again.
  template <int kCols>
  FLASH_EXT_DEVICE void send(const Accumulator<kCols>& scores, WarpMailbox<kCols>& box) const {
    expect(box, cute::elect_one_sync());
#pragma unroll
    for (int part = 0; part < kScoreParts; ++part)
      box.parts[part].send(scores, other_cta(), box.full[part], part);
    __syncwarp();  // Or ptxas takes the caller's loop for divergent.
  }

  // The order of two addends plays no part, so both CTAs get the same bits.
  template <int kCols>
  FLASH_EXT_DEVICE void add_received(Accumulator<kCols>& scores, WarpMailbox<kCols>& box) {
#pragma unroll
    for (int part = 0; part < kScoreParts; ++part) {
      wait_on(box.full[part], parity_);
      box.parts[part].add_to(scores, part);
    }
    finish_shared_accesses();
    __syncwarp();
    hand_back(box, kArrivalsPerWarp > 1 || cute::elect_one_sync());
    __syncwarp();
  }

  // By a thread. Both CTAs get the first one's ticket.
  FLASH_EXT_DEVICE int share(int ticket, ThreadMailbox& box) {
    expect(box, true);
    send_piece({static_cast<uint32_t>(ticket), 0, 0, 0}, address_in_cta(other_cta(), box.parts),
               address_in_cta(other_cta(), box.full));
    wait_on(box.full[0], parity_);
    if (other_cta() == 0) ticket = box.parts[0].x;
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
#pragma unroll
    for (Barrier& full : box.full) {
      if (leads) full.arrive_and_expect_tx(sizeof(box.parts[0]));
    }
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
