// Finding a CTA's next block takes a thread as long as a whole step does. So one thread finds it while the
// producer still loads the block before.
#pragma once

#include "attention/model/schedule.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/exchange.cuh"

namespace flash_ext::attention::sm90 {

// The blocks that a CTA is working on. Every role reads them here, which saves it the registers. No barrier
// keeps them from being overwritten: a consumer is done with one before it hands back the rows of the second
// after it, and the finder is never more than row_stages + 2 blocks past the rows last handed back.
template <int kRowStages, int kSlices>
struct BlockRing {
  static constexpr int kSlots = kRowStages + 4;

  Block blocks[kSlots];
  Barrier found;   // the producer waits here for the finder to write the next block
  Barrier wanted;  // the finder waits here for the producer to ask for another
  TicketMailbox<kSlices> tickets;

  FLASH_EXT_DEVICE void init_barriers() { found.init(1), wanted.init(1), tickets.init_barriers(); }
  FLASH_EXT_DEVICE Block& operator[](int slot) { return blocks[slot]; }
  static FLASH_EXT_DEVICE int after(int slot) { return slot + 1 == kSlots ? 0 : slot + 1; }
};

// The finder's loop, over the blocks for which is_needed(block). A CTA's first item is its own index. Later
// ones come from a counter that starts at 0, or else from waves that run to and fro, so that the CTAs with
// the longest blocks of one wave get the shortest of the next.
template <class Config, bool kFlexible, class Ring, class IsNeeded>
FLASH_EXT_DEVICE void find_blocks(const Schedule& schedule, Ring& ring, IsNeeded is_needed) {
  constexpr Tiles kTiles = Config::kTiles;
  const int items = schedule.is_idle() ? 0 : schedule.order.size();
  int slot = 0, wave = 0;
  uint32_t parity = 0;
  Exchange exchange;
  const auto draw_ticket = [&] {
    const bool draws = own_slice<kTiles.slices>() == 0;
    return exchange.share(draws ? atomicAdd(schedule.ticket_counter, 1) : 0, ring.tickets);
  };
  for (int index = blockIdx.x; index < items;) {
    Block& block = ring[slot];
    schedule.find<kTiles.rows(), kTiles.cols, kFlexible, kTiles.alignment()>(index, block);
    if (block.sequence == Block::kPastTheEnd) break;
    if (block.exists() && is_needed(block)) {
      keep_accesses_in_place();
      ring.found.arrive();
      wait_on(ring.wanted, parity);
      slot = Ring::after(slot), parity ^= 1;
    }
    ++wave;
    index = schedule.order.draws_tickets
                ? gridDim.x + draw_ticket()
                : wave * gridDim.x + (wave % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
  ring[slot].sequence = Block::kPastTheEnd;
  keep_accesses_in_place();
  ring.found.arrive();
  exchange.close(ring.tickets);
}

// The producer's end of the ring.
template <class Ring>
class BlockReader {
 public:
  int slot = Ring::kSlots - 1;

  FLASH_EXT_DEVICE explicit BlockReader(Ring& ring) : ring_(ring) {}

  // Moves on to the next block, and says whether there is one.
  FLASH_EXT_DEVICE bool next() {
    near_end(0);
    wait_on(ring_.found, parity_);
    slot = Ring::after(slot), parity_ ^= 1, has_asked_ = false;
    return ring_[slot].exists();
  }

  // Asks for the next block once this one has few tiles left to load. Any earlier, a CTA would take work that
  // another could have started sooner.
  FLASH_EXT_DEVICE void near_end(int tiles_left) {
    constexpr int kLead = 2;
    if (has_asked_ || tiles_left > kLead) return;
    keep_accesses_in_place();
    ring_.wanted.arrive();
    has_asked_ = true;
  }

 private:
  Ring& ring_;
  uint32_t parity_ = 0;
  bool has_asked_ = true;
};

}  // namespace flash_ext::attention::sm90
