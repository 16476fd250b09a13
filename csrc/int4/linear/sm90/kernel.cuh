// The product with an INT4 weight on Hopper.
//
// A producer thread streams codes and x through a ring. Each consumer warpgroup turns the codes of its 64
// rows into 16-bit values in registers, half a step at a time, while wgmma multiplies the half before.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/launch.cuh"
#include "int4/linear/overflow.cuh"
#include "int4/linear/sm90/decoder.cuh"

namespace flash_ext::linear::sm90 {

template <class Shared>
FLASH_EXT_DEVICE void produce(const Params& p, Shared& shared) {
  using XTile = typename Shared::XTile;
  using Hint = cute::TMA::CacheHintSm90;
  const Share share(p);
  const int x_bytes = XTile::kBytes / XTile::kHeight * p.loaded_tokens;
  // Codes that no other CTA reads need not stay in L2, and stream faster if they do not.
  const bool codes_are_read_once = Shared::kTokens < kManyTokens && gridDim.z == 1;
  const Hint codes_hint = codes_are_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  RingWriter<Shared::kStages> writer;
  wait_for_earlier_kernels();
  for (int column = share.first_column; column < share.end_column;
       column += Shared::kStepColumns, writer.advance()) {
    writer.acquire(shared.ring);
    auto& stage = shared.stages[writer.stage];
    Barrier& landed = writer.expect(shared.ring, x_bytes + p.plan.rows() * sizeof(stage.codes[0]));
    const auto load = [&](const CUtensorMap& map, void* to, int col, int row, Hint hint) {
      cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&landed), static_cast<uint64_t>(hint),
                                   to, col, row);
    };
    load(p.codes, stage.codes, column / kColumnsPerElement, share.first_row, codes_hint);
#pragma unroll
    for (int col = 0; col < XTile::kWidth; col += XTile::kPanelWidth) {
      load(p.x, &stage.x.elements[col * XTile::kHeight], column + col, share.first_loaded_token,
           Hint::EVICT_NORMAL);
    }
  }
}

template <class Shared>
struct Consumer {
  static constexpr DType kType = Shared::kType;

  const Params& p;
  Shared& shared;
  const int warp;
  const Share share{p};
  const int row = share.first_row + first_own_row();
  const Decoder<Shared> decoder{p.groups};
  ScaleLoader<kType, kWarpRows, 32> scale_loader{p.problem, p.groups, share.first_row + warp * kWarpRows};
  Accumulator<Shared::kTokens> sums;

  FLASH_EXT_DEVICE void run() {
    const int owner = uniform(warp % p.plan.splits), first_window = p.groups.window_of(share.first_column);
    if (share.first_column < share.end_column) scale_loader.prefetch(first_window);
    wait_for_earlier_kernels();
    scale_loader.load(first_window);
    uint32_t bias[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      load_if(p.problem.bias != nullptr && row + r < p.problem.sizes.outputs, bias[r],
              static_cast<const uint16_t*>(p.problem.bias) + row + r);
    }
    multiply();
    if (p.plan.splits > 1) add_splits(owner);
    if (blockIdx.y != owner) return;
    store(bias);
    redo_overflows();
  }

  FLASH_EXT_DEVICE void multiply() {
    constexpr int kHalf = Decoder<Shared>::kColumns;
    typename Decoder<Shared>::Weights halves[2];
    RingReader<Shared::kStages> reader, releaser;
    int window = -1;
    sums.clear();
    pin(sums);
#pragma unroll 1
    for (int column = share.first_column; column < share.end_column;
         column += Shared::kStepColumns, reader.advance()) {
      if (p.groups.window_of(column) != window) publish_scales(window = p.groups.window_of(column));
      reader.wait(shared.ring);
      const auto& stage = shared.stages[reader.stage];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decoder.decode(halves[half], half, stage, shared.scales[warp].entries[p.groups.in_window(column)]);
        pin(halves[half]);
        start_product(sums, halves[half], stage.x.template columns<kHalf>(half * kHalf), true);
        cute::warpgroup_wait<1>();
        if (half == 0 && column > share.first_column) releaser.release(shared.ring);  // the step before
      }
    }
    wait_for<0>(sums);
  }

  // The window belongs to this warp, whose lanes have all used what they read of the one before.
  FLASH_EXT_DEVICE void publish_scales(int window) {
    __syncwarp();
    scale_loader.publish(shared.scales[warp], kCodeDivisor<kType>);
    __syncwarp();
    if (window < p.groups.window_of(share.end_column - 1)) scale_loader.load(window + 1);
  }

  // The splits take turns to own a warp's sums. The owner adds the others' to its own, in a fixed order.
  FLASH_EXT_DEVICE void add_splits(int owner) {
    // Of `splits` adjacent warps a CTA owns one, so their places serve as that one's inboxes.
    const auto* const inbox_of_split = &shared.inboxes[warp - owner];
    Barrier& landed = shared.sums_landed[warp];
    // Each consumer of the cluster waits for all others to leave the stages, whose place the inboxes take.
    // Producers count as arrived once they have ended.
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
    if (blockIdx.y != owner) return inbox_of_split[blockIdx.y].send(sums, owner, landed);

    if (cute::elect_one_sync()) landed.arrive_and_expect_tx((p.plan.splits - 1) * sizeof(*inbox_of_split));
    wait_on(landed, 0);
#pragma unroll 1
    for (int split = 0; split < p.plan.splits; ++split) {
      if (split != owner) inbox_of_split[split].add_to(sums);
    }
  }

  FLASH_EXT_DEVICE void store(const uint32_t (&bias)[2]) const {
    const int outputs = p.problem.sizes.outputs, token = first_own_token();
    auto* const first = static_cast<uint16_t*>(p.problem.out) + int64_t{token} * outputs + row;
    const auto for_each_token = [&](auto store_pair) {
#pragma unroll
      for (int c = 0; c < sums.kCols; ++c) {
        const int step = FragmentCoords::col_step(c);
        const uint32_t pair =
            pack_pair<kType>(sums(0, c) + widen(bias[0], kType), sums(1, c) + widen(bias[1], kType));
        if (stores(token + step)) store_pair(first + int64_t{step} * outputs, pair);
      }
    };
    if (outputs % 2 == 0)
      return for_each_token([](uint16_t* to, uint32_t pair) { *reinterpret_cast<uint32_t*>(to) = pair; });
    for_each_token([&](uint16_t* to, uint32_t pair) {
      to[0] = pair;
      if (row + 1 < outputs) to[1] = pair >> 16;
    });
  }

  FLASH_EXT_DEVICE void redo_overflows() {
    OverflowWatch watch;
    sums.for_each([&](float sum, int, int c) {
      if (stores(first_own_token() + FragmentCoords::col_step(c))) watch.see(sum);
    });
    if (!watch.saw_any()) return;
#pragma unroll 1
    for (int i = 0; i < 2 * sums.kCols; ++i) {
      const int token = first_own_token() + FragmentCoords::col_step(i / 2);
      if (stores(token) && row + i % 2 < p.problem.sizes.outputs)
        redo_unless_finite<kType>(p.problem, p.groups, token, row + i % 2);
    }
  }

  FLASH_EXT_DEVICE int first_own_token() const { return share.first_loaded_token + threadIdx.x % 4 * 2; }

  FLASH_EXT_DEVICE bool stores(int token) const {
    const uint32_t count = row < p.problem.sizes.outputs ? p.problem.sizes.tokens - share.first_token : 0;
    return static_cast<uint32_t>(token - share.first_token) < count;
  }
};

// The producer's warp comes last. The sums of many tokens need its registers, which only a whole warpgroup
// can hand over.
template <class Shared>
struct Threads {
  static constexpr int kMostConsumers = Shared::kRoom.most_consumers;
  static constexpr bool kMovesRegisters = Shared::kTokens >= kManyTokens;
  static constexpr int kProducerRegisters = 32, kConsumerRegisters = kMostConsumers == 2 ? 232 : 160;

  static constexpr int count(int consumers = kMostConsumers) {
    return consumers * kWarpgroupThreads + (kMovesRegisters ? kWarpgroupThreads : 32);
  }
};

template <class Shared>
__global__ void __launch_bounds__(Threads<Shared>::count(), 1) multiply(const __grid_constant__ Params p) {
  using Own = Threads<Shared>;
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32), consumer_warps = 4 * p.plan.consumers;
  let_next_kernel_start();
  if (cute::elect_one_sync()) {
    if (warp == 0) shared.ring.init(consumer_warps);
    if (warp < consumer_warps) {
      shared.sums_landed[warp].init(1);
    } else if (warp == consumer_warps) {
      const Share share(p);
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.codes, share.first_column / kColumnsPerElement,
                                             share.first_row);
      cute::prefetch_tma_descriptor(&p.x);
    }
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();  // Nobody touches a barrier before it is set up.

  if (warp < consumer_warps) {
    if constexpr (Own::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<Own::kConsumerRegisters>();
    Consumer<Shared>{p, shared, warp}.run();
  } else {
    if constexpr (Own::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<Own::kProducerRegisters>();
    if (warp == consumer_warps && cute::elect_one_sync()) produce(p, shared);
  }
}

}  // namespace flash_ext::linear::sm90
