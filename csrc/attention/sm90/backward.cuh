// Attention backward on Hopper.
//
// One kernel serves both sides of the score matrix. A persistent CTA holds a block of rows and streams the
// other side past it; each consumer owns 64 of the rows and sums their gradients in registers:
//
//     holding Q and dO:   S = Q K^T     dP = dO V^T     dQ += dS K
//     holding K and V:    S^T = K Q^T   dP^T = V dO^T   dK += dS^T Q    dV += P^T dO
//
// Making S and dP twice costs two products in seven. In exchange no gradient is shared between CTAs, so
// there are no atomics, no fp32 copy of dQ, and the result is the same bits every time.
#pragma once

#include "attention/model/workspace.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/roles.cuh"
#include "attention/sm90/tma.cuh"
#include "attention/tile/mask.cuh"
#include "attention/tile/score_gradient.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::sm90 {

// A side's two operands are named by their width: `qk` is Q or K, and `v` is dO or V.
struct SideMaps {
  CUtensorMap qk, v;
};

// A gradient goes to `rounded`, or to `partial` when several CTAs each make a share of it.
struct GradientTensor {
  HalfTensor rounded;
  HeadTensor<float> partial;
  int width;
};

struct BackwardArgs {
  SideMaps held, streamed;
  CUtensorMap terms;
  GradientTensor qk_gradient, v_gradient;
  Band band;  // rows are the held side
  WorkOrder order;
  int* ticket_counter;
  Scale scale;
  int batch;
  int group_size;
};

// A consumer's share of a work item. Steps go through the tiles from last to first and, when queries are
// streamed, through the heads of the group within each tile.
struct alignas(16) BackwardTask {
  int batch;
  int head;
  int split;
  int first_row;
  int steps;  // negative says that the work is over
  int col;
  int member;
  Range seen;   // by any of the rows
  Range clear;  // needs no mask
};

// Config gives kType, kDims, kGradients and kTiles.
template <class Config>
struct BackwardShared {
  static constexpr Tiles kTiles = Config::kTiles;
  static constexpr bool kHoldsQueries = Config::kGradients == Gradients::kQuery;
  static constexpr bool kMakesDqk = Config::kGradients != Gradients::kValue;
  static constexpr bool kMakesDv = !kHoldsQueries && Config::kGradients != Gradients::kKey;

  template <int kHeight>
  using QkTile = SharedTile<Config::kType, kHeight, Config::kDims.qk>;
  template <int kHeight>
  using VTile = SharedTile<Config::kType, kHeight, Config::kDims.v>;
  using Terms = TermTile<kHoldsQueries ? kWarpgroupRows : kTiles.cols>;

  static constexpr int kHeldTiles = kTiles.consumers * kTiles.row_stages;

  QkTile<kWarpgroupRows> held_qk[kHeldTiles];
  QkTile<kTiles.cols> streamed_qk[kTiles.qk_stages];
  VTile<kTiles.cols> streamed_v[kTiles.v_stages];
  std::conditional_t<kMakesDqk, VTile<kWarpgroupRows>, char> held_v[kHeldTiles];  // dV alone needs no dP
  Terms terms[kHoldsQueries ? kHeldTiles : kTiles.qk_stages];                     // they travel with Q
  BackwardTask tasks[kHeldTiles];
  RingBarriers<kTiles.row_stages> held_ring[kTiles.consumers];
  RingBarriers<kTiles.qk_stages> qk_ring;
  RingBarriers<kTiles.v_stages> v_ring;

  static FLASH_EXT_DEVICE int held_slot(int consumer, int stage) {
    return consumer * kTiles.row_stages + stage;
  }

  FLASH_EXT_DEVICE void init_barriers() {
    for (auto& ring : held_ring) ring.init(4);
    qk_ring.init(4 * kTiles.consumers);
    v_ring.init(4 * kTiles.consumers);
  }
};

// Moves to the next step's tile and head.
template <class Config>
FLASH_EXT_DEVICE void advance_step(int& col, int& member, int group_size) {
  if (BackwardShared<Config>::kHoldsQueries || ++member == group_size) {
    member = 0;
    col -= Config::kTiles.cols;
  }
}

template <class Config>
struct BackwardProducer {
  using Shared = BackwardShared<Config>;
  static constexpr int kConsumers = Config::kTiles.consumers;
  static constexpr int kCols = Config::kTiles.cols;

  const BackwardArgs& args;
  Shared& shared;
  RingWriter<Config::kTiles.row_stages> held_writer;
  RingWriter<Config::kTiles.qk_stages> qk_writer;
  RingWriter<Config::kTiles.v_stages> v_writer;

  FLASH_EXT_DEVICE void run() {
    for (int index = blockIdx.x; index < args.order.size();
         index = next_item_index(index, args.order, args.ticket_counter)) {
      const WorkItem item = args.order[index];
      const BackwardTask task = task_for(item);
      const int first_head = Shared::kHoldsQueries ? item.kv_head : item.kv_head * args.group_size;
      int col = task.col;
      int member = task.member;

      // The first streamed tiles go ahead, since their buffers come free before the held ones do.
      if constexpr (Config::kTiles.row_stages == 1) prefetch_held(task);
      if (task.steps > 0) stream({task.batch, first_head + member, col});
      hand_over(task);
      for (int step = 1; step < task.steps; ++step) {
        advance_step<Config>(col, member, args.group_size);
        stream({task.batch, first_head + member, col});
      }
    }
    dismiss_consumers();
  }

  FLASH_EXT_DEVICE BackwardTask task_for(WorkItem item) const {
    const TileSpan span =
        args.band.tiles_for({item.first_row, item.first_row + kConsumers * kWarpgroupRows}, kCols);
    const int last_col = span.origin + (span.count - 1) * kCols;
    if constexpr (Shared::kHoldsQueries) {
      return {
          item.batch, item.kv_head * args.group_size + item.member, 0, item.first_row, span.count, last_col,
          0};
    } else {
      const Range steps = share_of(span.count * args.group_size, item.member, args.order.members);
      return {item.batch,
              item.kv_head,
              item.member,
              item.first_row,
              steps.end - steps.begin,
              last_col - steps.begin / args.group_size * kCols,
              steps.begin % args.group_size};
    }
  }

  FLASH_EXT_DEVICE void stream(TileAddress from) {
    auto& qk = shared.streamed_qk[qk_writer.stage];
    qk_writer.acquire(shared.qk_ring);
    Barrier& landed =
        qk_writer.expect(shared.qk_ring, qk.kBytes + (Shared::kHoldsQueries ? 0 : Shared::Terms::kBytes));
    load(qk, args.streamed.qk, from, landed);
    if constexpr (!Shared::kHoldsQueries) load(shared.terms[qk_writer.stage], args.terms, from, landed);
    qk_writer.advance();

    auto& v = shared.streamed_v[v_writer.stage];
    v_writer.acquire(shared.v_ring);
    load(v, args.streamed.v, from, v_writer.expect(shared.v_ring, v.kBytes));
    v_writer.advance();
  }

  FLASH_EXT_DEVICE void prefetch_held(const BackwardTask& task) const {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const TileAddress from{task.batch, task.head, task.first_row + consumer * kWarpgroupRows};
      prefetch<typename Shared::template QkTile<kWarpgroupRows>>(args.held.qk, from);
      if constexpr (Shared::kMakesDqk)
        prefetch<typename Shared::template VTile<kWarpgroupRows>>(args.held.v, from);
    }
  }

  FLASH_EXT_DEVICE void hand_over(BackwardTask task) {
    constexpr int kBytes = sizeof(shared.held_qk[0]) + (Shared::kMakesDqk ? sizeof(shared.held_v[0]) : 0) +
                           (Shared::kHoldsQueries ? Shared::Terms::kBytes : 0);
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer, task.first_row += kWarpgroupRows) {
      const Range rows{task.first_row, task.first_row + kWarpgroupRows};
      task.seen = args.band.seen_by_any(rows);
      task.clear = args.band.seen_by_all(rows);
      const int slot = Shared::held_slot(consumer, held_writer.stage);
      const TileAddress from{task.batch, task.head, task.first_row};

      held_writer.acquire(shared.held_ring[consumer]);
      shared.tasks[slot] = task;
      Barrier& landed = held_writer.expect(shared.held_ring[consumer], kBytes);
      load(shared.held_qk[slot], args.held.qk, from, landed);
      if constexpr (Shared::kMakesDqk) load(shared.held_v[slot], args.held.v, from, landed);
      if constexpr (Shared::kHoldsQueries) load(shared.terms[slot], args.terms, from, landed);
    }
    held_writer.advance();
  }

  FLASH_EXT_DEVICE void dismiss_consumers() {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      held_writer.acquire(shared.held_ring[consumer]);
      shared.tasks[Shared::held_slot(consumer, held_writer.stage)].steps = -1;
      held_writer.expect(shared.held_ring[consumer], 0);
    }
  }
};

template <class Config>
struct BackwardConsumer {
  using Shared = BackwardShared<Config>;
  static constexpr DType kType = Config::kType;
  static constexpr int kCols = Config::kTiles.cols;
  static constexpr bool kHeldInRegisters = Config::kTiles.rows_in_registers;
  // dV's product can run under the work on dS, when there are registers for P in both precisions meanwhile.
  static constexpr bool kEarlyDv =
      Shared::kMakesDv && (Config::kDims.qk + Config::kDims.v) / 2 + kCols * 5 / 4 <= 208;

  const BackwardArgs& args;
  Shared& shared;
  const int consumer;
  const Turns<Config::kTiles.consumers> turns{consumer};
  RingReader<Config::kTiles.row_stages> held_reader;
  RingReader<Config::kTiles.qk_stages> qk_reader;
  RingReader<Config::kTiles.v_stages> v_reader;

  BackwardTask task;  // `steps`, `col` and `member` move on with each step
  TermsByRow<2> held_terms;
  RegisterOperand<kType, Config::kDims.qk> qk_registers;
  RegisterOperand<kType, Config::kDims.v> v_registers;
  Accumulator<Config::kDims.qk> qk_gradient;  // dQ or dK
  Accumulator<Config::kDims.v> v_gradient;

  FLASH_EXT_DEVICE void run() {
    for (take_task(); task.steps >= 0; take_task()) {
      qk_gradient.clear();
      v_gradient.clear();
      if (task.steps == 0) release_held();
      while (task.steps-- > 0) {
        if (!task.seen.overlaps({task.col, task.col + kCols})) {
          skip_step();
        } else if constexpr (Shared::kMakesDqk) {
          step();
        } else {
          dv_step();
        }
        advance_step<Config>(task.col, task.member, args.group_size);
      }
      if constexpr (Shared::kMakesDqk) {
        qk_gradient.for_each([&](float& x, int, int) { x *= args.scale.natural; });
        store(qk_gradient, args.qk_gradient);
      }
      if constexpr (Shared::kMakesDv) store(v_gradient, args.v_gradient);
    }
  }

  FLASH_EXT_DEVICE void step() {
    Accumulator<kCols> scores;    // S, then P
    Accumulator<kCols> gradient;  // dP, then dS
    RegisterOperand<kType, kCols> rounded_probabilities, rounded_gradient;
    const auto& streamed_qk = shared.streamed_qk[qk_reader.stage];
    const auto& streamed_v = shared.streamed_v[v_reader.stage];
    const auto start_dv = [&] {
      rounded_probabilities.pack(scores);
      start_accumulation(v_gradient, rounded_probabilities, streamed_v);
    };

    start_scores(scores);
    v_reader.wait(shared.v_ring);
    start_product(gradient, held_v(), streamed_v);
    const auto terms = current_terms();
    make_probabilities<1>(scores, terms);

    if constexpr (kEarlyDv) {
      start_dv();
      wait_for<1>(gradient);
    } else {
      finish_before_waiting(scores, v_reader, shared.v_ring);
      wait_for<0>(gradient);
    }
    if constexpr (!Shared::kMakesDv) v_reader.release(shared.v_ring);
    softmax_gradient(gradient, scores, terms);
    rounded_gradient.pack(gradient);

    if constexpr (Shared::kMakesDv && !kEarlyDv) {
      pin(rounded_gradient);
      start_dv();
    }
    start_accumulation(qk_gradient, rounded_gradient, streamed_qk);
    if (task.steps == 0) release_held();
    if constexpr (Shared::kMakesDv) {
      wait_for<1>(v_gradient);
      v_reader.release(shared.v_ring);
    }
    wait_for<0>(qk_gradient);
    qk_reader.release(shared.qk_ring);
  }

  // The step of a launch that makes dV alone, which needs neither dP nor dS.
  FLASH_EXT_DEVICE void dv_step() {
    Accumulator<kCols> scores;
    RegisterOperand<kType, kCols> rounded_probabilities;
    start_scores(scores);
    make_probabilities<0>(scores, current_terms());
    rounded_probabilities.pack(scores);
    pin(rounded_probabilities);
    qk_reader.release(shared.qk_ring);
    if (task.steps == 0) release_held();

    v_reader.wait(shared.v_ring);
    start_accumulation(v_gradient, rounded_probabilities, shared.streamed_v[v_reader.stage]);
    wait_for<0>(v_gradient);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE void start_scores(Accumulator<kCols>& scores) {
    qk_reader.wait(shared.qk_ring);
    turns.wait();
    start_product(scores, held_qk(), shared.streamed_qk[qk_reader.stage]);
  }

  // The turn passes only when S is there, which keeps the consumers half a step apart.
  template <int kNewerProducts, class Terms>
  FLASH_EXT_DEVICE void make_probabilities(Accumulator<kCols>& scores, const Terms& terms) {
    wait_for<kNewerProducts>(scores);
    turns.pass();
    mask_scores(scores, args.band, task.clear, task.first_row + row_of_warp(), task.col);
    scores_to_probabilities(scores, terms, args.scale.base2);
  }

  // Keeps the rings and the turns moving for the consumers that do see this tile.
  FLASH_EXT_DEVICE void skip_step() {
    turns.wait();
    turns.pass();
    if (task.steps == 0) release_held();
    qk_reader.wait(shared.qk_ring);
    qk_reader.release(shared.qk_ring);
    v_reader.wait(shared.v_ring);
    v_reader.release(shared.v_ring);
  }

  FLASH_EXT_DEVICE int held_slot() const { return Shared::held_slot(consumer, held_reader.stage); }

  FLASH_EXT_DEVICE void take_task() {
    held_reader.wait(shared.held_ring[consumer]);
    task = shared.tasks[held_slot()];
    if constexpr (Shared::kHoldsQueries) held_terms.load(shared.terms[held_slot()], row_of_warp());
    if constexpr (kHeldInRegisters) {
      shared.held_qk[held_slot()].read(qk_registers, row_of_warp());
      if constexpr (Shared::kMakesDqk) shared.held_v[held_slot()].read(v_registers, row_of_warp());
      held_reader.release(shared.held_ring[consumer]);
    }
  }

  FLASH_EXT_DEVICE void release_held() {
    if constexpr (!kHeldInRegisters) held_reader.release(shared.held_ring[consumer]);
  }

  FLASH_EXT_DEVICE const auto& held_qk() const {
    if constexpr (kHeldInRegisters) {
      return qk_registers;
    } else {
      return shared.held_qk[held_slot()];
    }
  }

  FLASH_EXT_DEVICE const auto& held_v() const {
    if constexpr (kHeldInRegisters) {
      return v_registers;
    } else {
      return shared.held_v[held_slot()];
    }
  }

  FLASH_EXT_DEVICE auto current_terms() const {
    if constexpr (Shared::kHoldsQueries) {
      return held_terms;
    } else {
      return TermsByColumn<kCols>(shared.terms[qk_reader.stage]);
    }
  }

  template <int kWidth>
  FLASH_EXT_DEVICE void store(const Accumulator<kWidth>& values, const GradientTensor& tensor) const {
    const Destination to{task.split * args.batch + task.batch, task.head, task.first_row + row_of_warp(),
                         args.band.rows, tensor.width};
    if (Shared::kHoldsQueries || args.order.members == 1) {
      store_rounded<kType>(values, tensor.rounded, to);
    } else {
      store_exact(values, tensor.partial, to);
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(threads_for(Config::kTiles.consumers), 1)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  run_roles<Config::kTiles.consumers, BackwardShared<Config>, BackwardProducer<Config>,
            BackwardConsumer<Config>>(args);
}

}  // namespace flash_ext::attention::sm90
