// The producer of the Hopper forward kernel. For each block it streams K and V tiles, last keys first, and
// gives every consumer its queries and its task. It loads tiles from tensors itself, and requests those of a
// cache from the loaders.
#pragma once

#include "attention/sm90/forward_shared.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
struct ForwardProducer {
  using Shared = ForwardShared<Config>;
  static constexpr int kConsumers = Config::kTiles.consumers;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kPlain = Config::kTier == Tier::kPlain;
  static constexpr bool kFlexible = Config::kFlexible;
  static constexpr bool kEightBits = Config::kTiles.eight_bits;

  const ForwardArgs& args;
  Shared& shared;
  RingWriter<Config::kTiles.row_stages> q_writer;
  RingWriter<Config::kTiles.qk_stages> k_writer;
  RingWriter<Shared::kVStages> v_writer;
  RingWriter<TileRequests::kCount> request_writer;

  TileAddress behind;  // V runs one tile behind K, across blocks too, as the consumers free them
  bool owes_values = false;

  static FLASH_EXT_DEVICE void find_blocks(const ForwardArgs& args, Shared& shared) {
    sm90::find_blocks<Config, kFlexible>(args.schedule, shared.blocks, [](Block& block) {
      // In the plain tier, queries that see nothing get their zeros from a tile past the last key.
      if (kPlain && block.span.count == 0) block.span = {block.band.cols, 1}, block.gaps = {};
      return true;
    });
  }

  FLASH_EXT_DEVICE void run() {
    for (BlockReader blocks(shared.blocks); blocks.next();) {
      const Block& block = shared.blocks[blocks.slot];
      int position = block.span.last(kCols), left = block.span.count;
      blocks.near_end(left);
      if constexpr (Config::kTiles.row_stages == 1) prefetch_queries(block);
      stream(block, position);
      hand_over(block, blocks.slot);
      while (--left > 0) {
        blocks.near_end(left);
        stream(block, position -= kCols);
      }
    }
    if (owes_values) load_values(behind);
    dismiss_consumers();
    if (reads_cache()) request({{0, 0}, 0, 0, -1});
  }

  static FLASH_EXT_DEVICE int slice() { return own_slice<Config::kTiles.slices>(); }

  FLASH_EXT_DEVICE bool reads_cache() const {
    return kFlexible && (Shared::kValuesInKeys || args.params.problem.source == KeySource::kCache);
  }

  FLASH_EXT_DEVICE void stream(const Block& block, int position) {
    const bool has_tile = kPlain || position >= block.span.origin;
    if (!reads_cache()) return load_from_tensors(block, position, has_tile);
    const Range seen{block.ranges.seen.begin - position, max(block.ranges.seen.end, 0) - position};
    if (has_tile) request({seen, block.col_origin + position, block.sequence, block.kv_head});
  }

  FLASH_EXT_DEVICE void request(const TileRequest& tile) {
    request_writer.acquire(shared.requests.ring);
    shared.requests.stages[request_writer.stage] = tile;
    request_writer.expect(shared.requests.ring, 0);
    request_writer.advance();
  }

  FLASH_EXT_DEVICE void load_from_tensors(const Block& block, int position, bool has_tile) {
    TileAddress keys{};
    if (has_tile) {
      const Tile tile = block.gaps.tile_at<kCols>(position);
      keys = address_of_keys(block, tile.col);
      load_keys(keys, tile);
    }
    if (owes_values) load_values(behind);
    behind = keys;
    owes_values = has_tile;
  }

  // For codes, `batch` is the index of their tile. Past the end there is none, and nothing is loaded.
  static constexpr int kNoCodes = -1;

  FLASH_EXT_DEVICE TileAddress address_of_keys(const Block& block, int col) const {
    if constexpr (kEightBits) {
      const int index = args.params.codes.keys.index_of(block.sequence, block.col_origin, block.kv_head, col);
      return {col < block.band.cols ? index : kNoCodes, 0, 0};
    }
    return args.keys.address(block.col_origin, block.band.cols, block.kv_head, col).in_slice(slice());
  }

  FLASH_EXT_DEVICE Eviction eviction() const { return kFlexible ? args.eviction : Eviction::EVICT_NORMAL; }

  FLASH_EXT_DEVICE void load_keys(TileAddress from, Tile tile) {
    k_writer.acquire(shared.k_ring);
    shared.tiles[k_writer.stage] = tile;
    const bool exists = !kEightBits || from.batch != kNoCodes;
    Barrier& landed = k_writer.expect(shared.k_ring, exists ? Shared::KTile::kBytes : 0);
    if constexpr (kEightBits) {
      if (exists) load(shared.k[k_writer.stage], args.params.codes.keys.data[from.batch], landed);
    } else {
      load_rows(shared.k[k_writer.stage], 0, args.k, from, landed, eviction());
    }
    k_writer.advance();
  }

  FLASH_EXT_DEVICE void load_values(TileAddress from) {
    if constexpr (!Shared::kValuesInKeys) {
      v_writer.acquire(shared.v_ring);
      Barrier& landed = v_writer.expect(shared.v_ring, Shared::VTile::kBytes);
      load_rows(shared.v[v_writer.stage], 0, args.v, from, landed, eviction());
      v_writer.advance();
    }
  }

  FLASH_EXT_DEVICE Range queries_of(const Block& block, int consumer) const {
    const Pairing pairing = args.schedule.pairing<kFlexible>(block);
    return pairing.queries_of(rows_of(block, pairing, consumer));
  }

  FLASH_EXT_DEVICE int real_rows(const Block& block, int consumer) const {
    const Pairing pairing = args.schedule.pairing<kFlexible>(block);
    return pairing.first_row_of(block.band.rows - block.first_row) - consumer * kWarpgroupRows;
  }

  // Rows of padding get the next heads' queries, whose results are dropped.
  FLASH_EXT_DEVICE TileAddress address_of(const Block& block, int consumer) const {
    if constexpr (kEightBits) {
      const int row = queries_of(block, consumer).begin;
      const int index = args.params.codes.queries.index_of(block.sequence, block.row_origin, block.head, row);
      return {row >= 0 && row < block.band.rows ? index : kNoCodes, 0, 0};
    }
    const int head = block.head + args.schedule.pairing<kFlexible>(block).place_of(consumer * kWarpgroupRows);
    return args.queries.template as<kFlexible>()
        .address(block.row_origin, block.band.rows, head, queries_of(block, consumer).begin)
        .in_slice(slice());
  }

  FLASH_EXT_DEVICE void prefetch_queries(const Block& block) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      prefetch<typename Shared::QTile>(args.q, address_of(block, consumer));
    }
  }

  FLASH_EXT_DEVICE void hand_over(const Block& block, int slot) {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Range queries = queries_of(block, consumer), seen = seen_positions(block, queries);
      // Counted from the origin. In the plain tier, real queries always compute a tile.
      const int origin = block.span.origin, least = kPlain && queries.overlaps({0, block.band.rows});
      const int end = min_of(ceil_div(max_of(seen.end - origin, least), kCols), block.span.count);
      const int begin = min_of(max_of(seen.begin - origin, 0) / kCols, end - least);
      const ForwardTask task{slot,
                             end - begin,
                             block.span.count - end,
                             begin,
                             block.clear_positions(queries),
                             origin + (end - 1) * kCols,
                             Config::kTiles.slices > 1 ? real_rows(block, consumer) : 0};
      const TileAddress from = address_of(block, consumer);

      auto& ring = shared.q_ring[consumer];
      q_writer.acquire(ring);
      shared.tasks[consumer][q_writer.stage] = task;
      if constexpr (kEightBits) {
        load_query_codes(block, slot, consumer, from.batch);
      } else {
        load(shared.q[consumer][q_writer.stage], args.q, from, q_writer.expect(ring, Shared::QTile::kBytes));
      }
    }
    q_writer.advance();
  }

  FLASH_EXT_DEVICE void load_query_codes(const Block& block, int slot, int consumer, int index) {
    constexpr int kBytes = Shared::QTile::kBytes + sizeof(LeftOutOfCodes);
    Barrier& landed = q_writer.expect(shared.q_ring[consumer], index != kNoCodes ? kBytes : 0);
    if (index == kNoCodes) return;
    const QueryTile& queries = args.params.codes.queries.data[index];
    LeftOutOfCodes& left_out = shared.left_out[slot][consumer];
    load(shared.q[consumer][q_writer.stage], queries.codes, landed);
    load(left_out.score_offsets, queries.score_offsets, landed);
    load(left_out.values, args.params.codes.statistics_of(block.sequence, block.kv_head).v, landed);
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
