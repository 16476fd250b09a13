// The producer of the Hopper forward kernel. For each block it streams K and V tiles, last keys first, and
// gives every consumer its queries and its task.
#pragma once

#include "attention/sm90/key_sources.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
struct ForwardProducer {
  using Shared = ForwardShared<Config>;
  using Location = typename SourceOf<Config>::Location;
  static constexpr int kConsumers = Config::kTiles.consumers;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;

  const ForwardArgs& args;
  Shared& shared;
  const SourceOf<Config> source{args};
  RingWriter<Config::kTiles.row_stages> q_writer;
  RingWriter<Config::kTiles.qk_stages> k_writer;
  RingWriter<Config::kTiles.v_stages> v_writer;

  Location behind;  // V runs one tile behind K, across blocks too, as the consumers free them
  bool owes_values = false;

  FLASH_EXT_DEVICE void run() {
    const auto prepare = [&](Block& block) {
      // In the plain tier, queries that see nothing get their zeros from a tile past the last key.
      if (kPlain && block.span.count == 0) block.span = {block.band.cols, 1}, block.gaps = {};
      if constexpr (Config::kTiles.row_stages == 1) prefetch_queries(block);
    };
    source.for_each_block(shared.blocks, prepare, [&](const Block& block, int slot) {
      int position = block.span.last(kCols);
      stream(block, position);
      if (source.leads()) hand_over(block, slot);
      if constexpr (Shared::kCached) __syncwarp();
      q_writer.advance();
      for (position -= kCols; position >= block.span.origin; position -= kCols) stream(block, position);
    });
    if (owes_values) load_values(behind);
    if (source.leads()) dismiss_consumers();
    source.close();
  }

  FLASH_EXT_DEVICE void stream(const Block& block, int position) {
    const bool has_tile = kPlain || position >= block.span.origin;
    Location keys{};
    if (has_tile) {
      const Tile tile = Shared::kCached ? Tile{position, false} : block.gaps.tile_at<kCols>(position);
      keys = source.locate(block, tile.col);
      load_keys(keys, tile);
    }
    if (owes_values) load_values(behind);
    behind = keys;
    owes_values = has_tile;
  }

  FLASH_EXT_DEVICE void load_keys(const Location& from, Tile tile) {
    const StreamedOperand keys{args.k, args.params.k, args.params.problem.dims.qk};
    source.fill(shared.k[k_writer.stage], shared.k_ring, k_writer, keys, from,
                [&] { shared.tiles[k_writer.stage] = tile; });
    k_writer.advance();
  }

  FLASH_EXT_DEVICE void load_values(const Location& from) {
    const StreamedOperand values{args.v, args.params.v, args.params.problem.dims.v};
    source.fill(shared.v[v_writer.stage], shared.v_ring, v_writer, values, from, [] {});
    v_writer.advance();
  }

  FLASH_EXT_DEVICE Range queries_of(const Block& block, int consumer) const {
    const Pairing pairing = args.schedule.pairing(block);
    return pairing.queries_of(rows_of(block, pairing, consumer));
  }

  // Rows of padding get the next heads' queries, whose results are dropped.
  FLASH_EXT_DEVICE TileAddress address_of(const Block& block, Range queries) const {
    return args.queries.address(block.row_origin, block.band.rows, block.head, queries.begin);
  }

  FLASH_EXT_DEVICE void prefetch_queries(const Block& block) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      prefetch<typename Shared::QTile>(args.q, address_of(block, queries_of(block, consumer)));
    }
  }

  FLASH_EXT_DEVICE void hand_over(const Block& block, int slot) {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Range queries = queries_of(block, consumer), seen = seen_positions(block, queries);
      // Counted from the origin. The plain tier always computes a tile.
      const int origin = block.span.origin;
      const int end = min_of(ceil_div(max_of(seen.end - origin, int{kPlain}), kCols), block.span.count);
      const int begin = min_of(max_of(seen.begin - origin, 0) / kCols, end - kPlain);
      const ForwardTask task{slot,
                             end - begin,
                             block.span.count - end,
                             begin,
                             block.seen_by_all(queries) & block.unmasked,
                             origin + (end - 1) * kCols};
      const TileAddress from = address_of(block, queries);

      auto& ring = shared.q_ring[consumer];
      q_writer.acquire(ring);
      shared.tasks[consumer][q_writer.stage] = task;
      load(shared.q[consumer][q_writer.stage], args.q, from, q_writer.expect(ring, Shared::QTile::kBytes));
    }
  }

  FLASH_EXT_DEVICE void dismiss_consumers() {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      q_writer.acquire(shared.q_ring[consumer]);
      shared.tasks[consumer][q_writer.stage].tiles = -1;
      q_writer.expect(shared.q_ring[consumer], 0);
    }
  }
};

}  // namespace flash_ext::attention::sm90
