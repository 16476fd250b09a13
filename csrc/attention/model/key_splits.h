// When the tile kernels split a block's keys among CTAs. The planner decides where it knows the lengths, and
// passes/place_blocks.cu where they are on the device. Both estimate the launch's time, counted in steps.
#pragma once

#include <cmath>

#include "attention/model/band.h"
#include "attention/model/parts.h"

namespace flash_ext::attention {

// Sums over the sequences of a launch, for one way to split them.
struct LaunchWork {
  float items;
  float steps;
  float steps_if_even;  // if every block were as long as its sequence's longest
  float tiles_read;     // from memory, where blocks that stream the same keys count once
  float part_blocks;    // the parts' size, in full blocks
  float longest;        // item; the one member that is a maximum

  FLASH_EXT_HOST_DEVICE void add(const LaunchWork& other, float times = 1) {
    items += other.items * times;
    steps += other.steps * times;
    steps_if_even += other.steps_if_even * times;
    tiles_read += other.tiles_read * times;
    part_blocks += other.part_blocks * times;
    longest = max_of(longest, other.longest);
  }
};

struct SplitRule {
  // Splits aim at filling up to this many waves of CTAs, which also bounds the number of parts.
  static constexpr int kMostWaves = 3;
  static constexpr float kLeastShare = 2;
  static constexpr float kNoSplits = INFINITY;  // as a share

  int resident_ctas;
  int heads_kv;
  int members;
  int block_queries;
  int tile_cols;
  int fixed;  // splits that the caller asked for, or 0

  // `share` is the least number of steps that a split takes.
  FLASH_EXT_HOST_DEVICE int splits_of(const Band& band, float share) const {
    const int longest = longest_block(band);
    return clamped(fixed > 0 ? min_of(fixed, longest) : static_cast<int>(longest / share), 1, kMostSplits);
  }

  FLASH_EXT_HOST_DEVICE LaunchWork work_of(const Band& band, float share) const {
    const float heads = heads_kv * members, blocks = heads * ceil_div(band.rows, block_queries);
    const float longest = longest_block(band), splits = splits_of(band, share);
    return {blocks * splits,
            blocks * tiles_seen(band, band.rows / 2),
            blocks * longest,
            heads_kv * longest,
            splits > 1 ? heads * splits * band.rows / block_queries : 0,
            longest / splits};
  }

  // total(share) sums `work_of` over the sequences.
  template <class Total>
  FLASH_EXT_HOST_DEVICE float best_share(Total total) const {
    const LaunchWork whole = total(kNoSplits);
    float best = kNoSplits, time_to_beat = 0.95f * time_of(whole);
    const float least_time = max_of(whole.steps / resident_ctas, memory_time(whole)) + kMergeSteps;
    for (int waves = 1; waves <= kMostWaves && least_time < time_to_beat; ++waves) {
      const float share = max_of(whole.steps_if_even / (waves * resident_ctas), float{kLeastShare});
      const float time = time_of(total(share));
      if (time < time_to_beat) best = share, time_to_beat = 0.95f * time;
    }
    return best;
  }

  // Of all sequences together, whichever share is best.
  int most_parts() const { return kMostWaves * resident_ctas / (heads_kv * members) + 1; }

 private:
  static constexpr float kItemSteps = 1.5f;   // to start and end one
  static constexpr float kMergeSteps = 3;     // for its launch
  static constexpr float kPartSteps = 4;      // for each wave of full parts, written and read again
  static constexpr float kSaturating = 0.7f;  // of the CTAs, which use up memory's bandwidth

  FLASH_EXT_HOST_DEVICE int tiles_seen(const Band& band, int query) const {
    return band.tiles_for({query, query + block_queries}, tile_cols).count;
  }

  FLASH_EXT_HOST_DEVICE int longest_block(const Band& band) const {
    return max_of(tiles_seen(band, band.rows / 2), tiles_seen(band, max_of(band.rows - block_queries, 0)));
  }

  FLASH_EXT_HOST_DEVICE float memory_time(const LaunchWork& work) const {
    return work.tiles_read / (kSaturating * resident_ctas);
  }

  FLASH_EXT_HOST_DEVICE float time_of(const LaunchWork& work) const {
    const float waves = ceilf(work.items / resident_ctas), typical = work.steps / max_of(work.items, 1.f);
    const float compute = max_of(work.longest + kItemSteps, waves * (typical + kItemSteps));
    const float merge =
        work.part_blocks > 0 ? kMergeSteps + kPartSteps * work.part_blocks / resident_ctas : 0;
    return max_of(compute, memory_time(work)) + merge;
  }
};

}  // namespace flash_ext::attention
