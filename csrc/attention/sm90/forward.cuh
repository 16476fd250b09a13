// Attention forward on Hopper.
//
// A persistent CTA takes one block of queries after another. Its producer streams K and V tiles, last keys
// first. Each consumer owns 64 of the queries and runs one step for each tile:
//
//     start S = Q K^T for this tile and O += P V for the one before;  softmax(S) under the second product
//
// The steps run on across blocks: a block's first product goes out with the last one of the block before,
// so the tensor cores do not drain in between.
#pragma once

#include "attention/model/params.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/roles.cuh"
#include "attention/sm90/tma.cuh"
#include "attention/tile/mask.cuh"
#include "attention/tile/softmax.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::sm90 {

struct ForwardArgs {
  CUtensorMap q, k, v;
  ForwardParams params;
  WorkOrder order;
};

// A consumer's share of a work item. The producer hands it over together with the queries.
struct alignas(16) ForwardTask {
  int batch;
  int head;
  int first_row;
  int tiles;          // to compute; 0 says that the work is over
  int skipped_tiles;  // come before those, and only other consumers' queries see them
  int first_col;      // of the first tile to compute
  Range clear;        // keys that need no mask
};

// Config gives kType, kDims and kTiles.
template <class Config>
struct ForwardShared {
  static constexpr Tiles kTiles = Config::kTiles;
  using QTile = SharedTile<Config::kType, kWarpgroupRows, Config::kDims.qk>;
  using KTile = SharedTile<Config::kType, kTiles.cols, Config::kDims.qk>;
  using VTile = SharedTile<Config::kType, kTiles.cols, Config::kDims.v>;

  QTile q[kTiles.consumers][kTiles.row_stages];
  KTile k[kTiles.qk_stages];
  VTile v[kTiles.v_stages];
  ForwardTask tasks[kTiles.consumers][kTiles.row_stages];
  RingBarriers<kTiles.row_stages> q_ring[kTiles.consumers];
  RingBarriers<kTiles.qk_stages> k_ring;
  RingBarriers<kTiles.v_stages> v_ring;

  FLASH_EXT_DEVICE void init_barriers() {
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(4 * kTiles.consumers);
    v_ring.init(4 * kTiles.consumers);
  }
};

template <class Config>
struct ForwardProducer {
  using Shared = ForwardShared<Config>;
  static constexpr int kConsumers = Config::kTiles.consumers;
  static constexpr int kCols = Config::kTiles.cols;

  const ForwardArgs& args;
  Shared& shared;
  RingWriter<Config::kTiles.row_stages> q_writer;
  RingWriter<Config::kTiles.qk_stages> k_writer;
  RingWriter<Config::kTiles.v_stages> v_writer;

  // V runs one tile behind K, across items too, because that is the order in which consumers free them.
  FLASH_EXT_DEVICE void run() {
    const Problem& problem = args.params.problem;
    TileAddress behind{};
    for (int index = blockIdx.x; index < args.order.size();
         index = next_item_index(index, args.order, args.params.ticket_counter)) {
      const WorkItem item = args.order[index];
      const TileAddress queries{item.batch, item.kv_head * args.order.members + item.member, item.first_row};
      TileSpan span =
          problem.band.tiles_for({item.first_row, item.first_row + kConsumers * kWarpgroupRows}, kCols);
      span.count = max_of(span.count, 1);  // Queries that see nothing get their zeros from a masked tile.
      TileAddress keys{item.batch, item.kv_head, span.origin + (span.count - 1) * kCols};

      if constexpr (Config::kTiles.row_stages == 1) prefetch_queries(queries);
      load_keys(keys);
      if (index != blockIdx.x) load_values(behind);
      hand_over(queries, span);
      behind = keys;
      while (behind.row > span.origin) {
        keys.row -= kCols;
        load_keys(keys);
        load_values(behind);
        behind = keys;
      }
    }
    load_values(behind);
    dismiss_consumers();
  }

  FLASH_EXT_DEVICE void load_keys(TileAddress from) {
    k_writer.acquire(shared.k_ring);
    load(shared.k[k_writer.stage], args.k, from, k_writer.expect(shared.k_ring, Shared::KTile::kBytes));
    k_writer.advance();
  }

  FLASH_EXT_DEVICE void load_values(TileAddress from) {
    v_writer.acquire(shared.v_ring);
    load(shared.v[v_writer.stage], args.v, from, v_writer.expect(shared.v_ring, Shared::VTile::kBytes));
    v_writer.advance();
  }

  FLASH_EXT_DEVICE void prefetch_queries(TileAddress queries) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer, queries.row += kWarpgroupRows) {
      prefetch<typename Shared::QTile>(args.q, queries);
    }
  }

  FLASH_EXT_DEVICE void hand_over(TileAddress queries, TileSpan span) {
    const Band& band = args.params.problem.band;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer, queries.row += kWarpgroupRows) {
      const Range rows{queries.row, queries.row + kWarpgroupRows};
      const int tiles = ceil_div(max_of(band.seen_by_any(rows).end - span.origin, 1), kCols);
      auto& ring = shared.q_ring[consumer];
      q_writer.acquire(ring);
      shared.tasks[consumer][q_writer.stage] = {queries.batch,         queries.head,
                                                queries.row,           tiles,
                                                span.count - tiles,    span.origin + (tiles - 1) * kCols,
                                                band.seen_by_all(rows)};
      load(shared.q[consumer][q_writer.stage], args.q, queries, q_writer.expect(ring, Shared::QTile::kBytes));
    }
    q_writer.advance();
  }

  FLASH_EXT_DEVICE void dismiss_consumers() {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      q_writer.acquire(shared.q_ring[consumer]);
      shared.tasks[consumer][q_writer.stage].tiles = 0;
      q_writer.expect(shared.q_ring[consumer], 0);
    }
  }
};

template <class Config>
struct ForwardConsumer {
  static constexpr DType kType = Config::kType;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kQueriesInRegisters = Config::kTiles.rows_in_registers;

  const ForwardArgs& args;
  ForwardShared<Config>& shared;
  const int consumer;
  const Turns<Config::kTiles.consumers> turns{consumer};
  RingReader<Config::kTiles.row_stages> q_reader;
  RingReader<Config::kTiles.qk_stages> k_reader;
  RingReader<Config::kTiles.v_stages> v_reader;

  ForwardTask task;  // `tiles` and `first_col` count down
  RegisterOperand<kType, Config::kDims.qk> queries;
  RegisterOperand<kType, kCols> weights;  // P of the tile before
  Accumulator<Config::kDims.v> out;
  OnlineSoftmax<2> softmax;

  FLASH_EXT_DEVICE void run() {
    take_task();
    while (task.tiles > 0) {
      skip_tiles();
      fill_step();
      while (true) {
        while (task.tiles > 0) inner_step();
        const TileAddress finished{task.batch, task.head, task.first_row};
        take_task();
        if (task.tiles == 0 || task.skipped_tiles > 0) {
          drain_step(finished);
          break;
        }
        crossing_step(finished);
      }
    }
  }

  // A task's first tile, when no product is pending.
  FLASH_EXT_DEVICE void fill_step() {
    Accumulator<kCols> scores;
    start_scores(scores);
    turns.pass();
    finish_scores<0>(scores);
    softmax.start(scores, args.params.scale.base2);
    weights.pack(scores);
    out.clear();
  }

  FLASH_EXT_DEVICE void inner_step() {
    Accumulator<kCols> scores;
    start_scores(scores);
    start_output();
    turns.pass();
    finish_scores<1>(scores);
    const auto correction = softmax.update(scores, args.params.scale.base2);
    finish_before_waiting(scores, v_reader, shared.v_ring);
    finish_output();
    correction.apply(out);
    weights.pack(scores);
  }

  // A task's first tile, under the last product of the task before.
  FLASH_EXT_DEVICE void crossing_step(TileAddress finished) {
    Accumulator<kCols> scores;
    start_scores(scores);
    start_output();
    turns.pass();
    finish_scores<1>(scores);
    auto finished_softmax = softmax;
    softmax.start(scores, args.params.scale.base2);
    finish_before_waiting(scores, v_reader, shared.v_ring);
    finish_output();
    weights.pack(scores);
    pin(weights);
    store(finished_softmax, finished);
    out.clear();
  }

  // A task's last product, when no tile follows at once.
  FLASH_EXT_DEVICE void drain_step(TileAddress finished) {
    start_output();
    finish_output();
    store(softmax, finished);
  }

  // Keeps the rings and the turns moving for the consumers that do need these tiles.
  FLASH_EXT_DEVICE void skip_tiles() {
#pragma unroll 1
    for (int tile = 0; tile < task.skipped_tiles; ++tile) {
      turns.wait();
      turns.pass();
      k_reader.wait(shared.k_ring);
      k_reader.release(shared.k_ring);
      v_reader.wait(shared.v_ring);
      v_reader.release(shared.v_ring);
    }
  }

  FLASH_EXT_DEVICE void take_task() {
    q_reader.wait(shared.q_ring[consumer]);
    task = shared.tasks[consumer][q_reader.stage];
    if constexpr (kQueriesInRegisters) {
      shared.q[consumer][q_reader.stage].read(queries, row_of_warp());
      q_reader.release(shared.q_ring[consumer]);
    }
  }

  FLASH_EXT_DEVICE void start_scores(Accumulator<kCols>& scores) {
    k_reader.wait(shared.k_ring);
    turns.wait();
    if constexpr (kQueriesInRegisters) {
      start_product(scores, queries, shared.k[k_reader.stage]);
    } else {
      start_product(scores, shared.q[consumer][q_reader.stage], shared.k[k_reader.stage]);
    }
  }

  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish_scores(Accumulator<kCols>& scores) {
    wait_for<kNewerProducts>(scores);
    k_reader.release(shared.k_ring);
    if (--task.tiles == 0 && !kQueriesInRegisters) q_reader.release(shared.q_ring[consumer]);
    mask_scores(scores, args.params.problem.band, task.clear, task.first_row + row_of_warp(), task.first_col);
    task.first_col -= kCols;
  }

  FLASH_EXT_DEVICE void start_output() {
    v_reader.wait(shared.v_ring);
    start_accumulation(out, weights, shared.v[v_reader.stage]);
  }

  FLASH_EXT_DEVICE void finish_output() {
    wait_for<0>(out);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE void store(OnlineSoftmax<2>& rows, TileAddress to) {
    store_forward_results<kType>(out, rows, args.params, to.batch, to.head, to.row + row_of_warp());
  }
};

template <class Config>
__global__ void __launch_bounds__(threads_for(Config::kTiles.consumers), 1)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  run_roles<Config::kTiles.consumers, ForwardShared<Config>, ForwardProducer<Config>,
            ForwardConsumer<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
