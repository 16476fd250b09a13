// When the tile kernels split a block's keys among CTAs. The planner decides where it knows the lengths, and
// passes/place_blocks.cu where they are on the device. Both estimate the launch's time, counted in steps:
// a step is one block on one tile.
#pragma once

#include <cmath>

#include "attention/model/band.h"
#include "attention/model/parts.h"

namespace flash_ext::attention {

// Of one sequence or of all, without splits, and for one item of each block.
struct BlockWork {
  float blocks;
  float queries;
  float steps;
  float steps_if_even;  // if every block were as long as its sequence's longest
  float tiles_read;     // from memory, where blocks that stream the same keys count once
  float longest;        // block; the one member that is a maximum and not a sum

  FLASH_EXT_HOST_DEVICE void add(const BlockWork& other, float times = 1) {
    blocks += other.blocks * times;
    queries += other.queries * times;
    steps += other.steps * times;
    steps_if_even += other.steps_if_even * times;
    tiles_read += other.tiles_read * times;
    longest = fmaxf(longest, other.longest);
  }
};

struct SplitRule {
  // Splits aim at filling up to this many waves of CTAs, which also bounds the number of parts.
  static constexpr int kMostWaves = 3;
  static constexpr float kNoSplits = 1e30f;  // as a share

  float blocks_per_wave;  // resident CTAs, over the items of a block
  int members;
  int block_queries;
  int tile_cols;
  float worth;  // the most that a split launch may take, of the time of a whole one
  int fixed;    // splits that the caller asked for, or 0

  // `share` is the least number of steps that a split takes.
  FLASH_EXT_HOST_DEVICE int splits_of(const Band& band, float share) const {
    const float longest = longest_block(band);
    return static_cast<int>(fixed > 0 ? fmaxf(fminf(fixed, longest), 1) : splits_of(longest, share));
  }

  FLASH_EXT_HOST_DEVICE BlockWork work_of(const Band& band) const {
    const float blocks = ceil_div(band.rows, block_queries), longest = longest_block(band);
    return {blocks,
            static_cast<float>(band.rows),
            blocks * tiles_seen(band, band.rows / 2),
            blocks * longest,
            longest,
            longest};
  }

  // The share with which the launch ends soonest. More waves have to gain a twentieth, since it is an
  // estimate.
  FLASH_EXT_HOST_DEVICE float best_share(const BlockWork& work) const {
    constexpr float kLeastShare = 2;
    float best = kNoSplits, time_to_beat = worth * time_of(work, best);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const float share = fmaxf(over(work.steps_if_even, waves * blocks_per_wave), kLeastShare);
      const float time = time_of(work, share);
      if (time < time_to_beat) best = share, time_to_beat = 0.95f * time;
    }
    return best;
  }

  // Of all sequences together. A sequence's blocks * splits is at most its steps_if_even / share, and those
  // sum to at most the blocks of kMostWaves. One more covers the rounding.
  int most_parts() const { return static_cast<int>(kMostWaves * blocks_per_wave) + 1; }

 private:
  static constexpr float kItemSteps = 1.5f;   // to start and end one
  static constexpr float kMergeSteps = 3;     // for its launch
  static constexpr float kPartSteps = 4;      // for each wave of full parts, written and read again
  static constexpr float kSaturating = 0.7f;  // of the CTAs, which use up memory's bandwidth

  // An estimate needs no exact quotient, which would take ten times as long on the device.
  static FLASH_EXT_HOST_DEVICE float over(float value, float divisor) {
#ifdef __CUDA_ARCH__
    return __fdividef(value, divisor);
#else
    return value / divisor;
#endif
  }

  static FLASH_EXT_HOST_DEVICE float splits_of(float steps, float share) {
    return fminf(fmaxf(floorf(over(steps * 1.0001f, share)), 1), kMostSplits);
  }

  FLASH_EXT_HOST_DEVICE float tiles_seen(const Band& band, int query) const {
    const Range keys = band.seen_by_any({query, query + block_queries});
    return ceilf(over(fmaxf(keys.end - keys.begin - 0.5f, 0), tile_cols));
  }

  FLASH_EXT_HOST_DEVICE float longest_block(const Band& band) const {
    return fmaxf(tiles_seen(band, band.rows / 2), tiles_seen(band, max_of(band.rows - block_queries, 0)));
  }

  // Every block counts as a typical one, and the longest by itself.
  FLASH_EXT_HOST_DEVICE float time_of(const BlockWork& work, float share) const {
    const float splits = splits_of(over(work.steps_if_even, work.blocks), share);
    const float splits_of_longest = splits_of(work.longest, share), items = work.blocks * splits;
    const float waves = ceilf(over(items, blocks_per_wave) - 1e-3f);
    const float compute = fmaxf(over(work.longest, splits_of_longest) + kItemSteps,
                                waves * (over(work.steps, items) + kItemSteps));
    const float memory = over(work.tiles_read, kSaturating * blocks_per_wave * members);
    const float part_waves = splits > 1 ? over(splits * work.queries, block_queries * blocks_per_wave) : 0;
    return fmaxf(compute, memory) + (splits_of_longest > 1 ? kMergeSteps + kPartSteps * part_waves : 0);
  }
};

}  // namespace flash_ext::attention
