// dK and dV from the P and dS that the launch for dQ has stored (model/stored_scores.h):
//
//     dV += P^T dO      dK += dS^T Q
//
// A persistent CTA makes one slice of one of the two for a block of keys, and each consumer owns 64 of those.
// The schedule's splits count these results. A step takes one strip of the chunk, last queries first.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "attention/sm90/score_strips.cuh"

namespace flash_ext::attention::sm90 {

struct StoredArgs {
  SideMaps queries;
  GradientTensor results[StoredScores::kMatrices];  // dV from P, and dK from dS
  float factors[StoredScores::kMatrices];
  Problem problem;
  Schedule schedule;
  Chunk chunk;
  StoredScores stored;
};

// What a block has to do in this chunk.
struct StoredWork {
  int matrix;
  int slice;
  Range keys;
  Range queries;  // that see those keys, in any chunk

  FLASH_EXT_DEVICE explicit StoredWork(const Block& block)
      : matrix(block.split.index % StoredScores::kMatrices),
        slice(block.split.index / StoredScores::kMatrices),
        keys{block.first_row, block.first_row + kStoredTiles.rows()},
        queries(block.band.seen_by_any(keys)) {}

  // Chunks go from the last queries to the first. Keys that no query sees get their zeros from the first.
  FLASH_EXT_DEVICE bool has_part_in(const Chunk& chunk) const {
    return queries.empty() ? chunk.queries.begin == 0 : queries.overlaps(chunk.queries);
  }
  FLASH_EXT_DEVICE bool starts_in(const Chunk& chunk) const {
    return queries.empty() || queries.end <= chunk.queries.end;
  }
  FLASH_EXT_DEVICE bool ends_in(const Chunk& chunk) const {
    return queries.empty() || queries.begin >= chunk.queries.begin;
  }

  // Calls step(first query, head within the group, the strip's keys) for each strip.
  template <class Step>
  FLASH_EXT_DEVICE void for_each_strip(const StoredArgs& args, Step step) const {
    constexpr int kHeight = StoredScores::kStripQueries;
    const Range own = queries & args.chunk.queries;
    if (own.empty()) return;
    for (int query = (own.end - 1) & -kHeight; query + kHeight > own.begin; query -= kHeight) {
      const Range stored = StoredScores::keys_of(args.problem.band, query);
#pragma unroll 1
      for (int member = 0; member < args.schedule.group_size; ++member) step(query, member, stored);
    }
  }
};

template <DType kType>
struct StoredShared {
  static constexpr Tiles kTiles = kStoredTiles;
  using Streamed = SharedTile<kType, kTiles.cols, kWidestSlice>;

  Streamed streamed[kTiles.qk_stages];
  ScorePiece pieces[kTiles.qk_stages][4 * kTiles.consumers];  // by warp
  BlockRing<kTiles.row_stages, 1> blocks;
  // Consumers wait here for the next of `blocks` to be written, and the producer for them to be done with it.
  RingBarriers<kTiles.row_stages> block_ring;
  RingBarriers<kTiles.qk_stages> step_ring;  // guards streamed and pieces

  FLASH_EXT_DEVICE void init_barriers() {
    block_ring.init(4 * kTiles.consumers);
    step_ring.init(4 * kTiles.consumers);
  }
};

template <DType kType>
struct StoredProducer {
  using Shared = StoredShared<kType>;

  const StoredArgs& args;
  Shared& shared;
  RingWriter<Shared::kTiles.row_stages> block_writer;
  RingWriter<Shared::kTiles.qk_stages> step_writer;

  static FLASH_EXT_DEVICE void find_blocks(const StoredArgs& args, Shared& shared) {
    sm90::find_blocks<Shared, false>(args.schedule, shared.blocks, [&](const Block& block) {
      return StoredWork(block).has_part_in(args.chunk);
    });
  }

  FLASH_EXT_DEVICE void run() {
    for (BlockReader blocks(shared.blocks); announce(blocks.next());) {
      const Block& block = shared.blocks[blocks.slot];
      const StoredWork work(block);
      work.for_each_strip(args, [&](int query, int member, Range stored) {
        load_step(work, {block.sequence, block.head + member, query, work.slice}, stored);
      });
    }
  }

  // The consumers see the end of the work in the ring too.
  FLASH_EXT_DEVICE bool announce(bool exists) {
    block_writer.acquire(shared.block_ring);
    block_writer.expect(shared.block_ring, 0);
    block_writer.advance();
    return exists;
  }

  FLASH_EXT_DEVICE void load_step(const StoredWork& work, TileAddress from, Range stored) {
    constexpr int kKeyBytes = StoredScores::kPieceBytes / StoredScores::kPieceKeys;
    const Range keys = stored & work.keys;
    const int bytes = (keys.end - keys.begin) * kKeyBytes;
    const char* const strip =
        args.stored.strip(args.problem, args.chunk, from.batch, from.head, from.row, work.matrix);
    auto& first_piece =
        shared.pieces[step_writer.stage][(keys.begin - work.keys.begin) / StoredScores::kPieceKeys];

    step_writer.acquire(shared.step_ring);
    Barrier& landed = step_writer.expect(shared.step_ring, bytes + Shared::Streamed::kBytes);
    cute::SM90_BULK_COPY_G2S::copy(strip + int64_t{keys.begin - stored.begin} * kKeyBytes,
                                   reinterpret_cast<uint64_t*>(&landed), first_piece, bytes);
    load(shared.streamed[step_writer.stage],
         work.matrix == StoredScores::kGradient ? args.queries.qk : args.queries.v, from, landed);
    step_writer.advance();
  }
};

template <DType kType>
struct StoredConsumer {
  using Shared = StoredShared<kType>;

  const StoredArgs& args;
  Shared& shared;
  const int index;  // among the CTA's consumers
  RingReader<Shared::kTiles.row_stages> block_reader{};
  RingReader<Shared::kTiles.qk_stages> step_reader{};
  Accumulator<kWidestSlice> sum{};

  FLASH_EXT_DEVICE void run() {
    for (int slot = 0;; slot = shared.blocks.after(slot)) {
      block_reader.wait(shared.block_ring);
      if (!uniform(shared.blocks[slot].exists())) return;
      run_block(shared.blocks[slot]);
      finish_shared_accesses();
      block_reader.release(shared.block_ring);
    }
  }

  FLASH_EXT_DEVICE void run_block(const Block& block) {
    const StoredWork work(block);
    const int warp = consumer_warp(), warp_row = work.keys.begin + warp * StoredScores::kPieceKeys;
    sum.clear();
    if (!work.starts_in(args.chunk))
      for_each_kept(block, [](float4& own, const float4& kept) { own = kept; });
    __syncwarp();

    work.for_each_strip(args, [&](int, int, Range stored) {
      RegisterOperand<kType, Shared::kTiles.cols> scores;
      step_reader.wait(shared.step_ring);
      read_transposed(scores, shared.pieces[step_reader.stage][warp], stored.holds({warp_row, warp_row + 1}));
      start_accumulation(sum, scores, shared.streamed[step_reader.stage]);
      wait_for<0>(sum);
      step_reader.release(shared.step_ring);
    });

    if (work.ends_in(args.chunk)) {
      store_gradient<kType>(sum, args.factors[work.matrix], args.results[work.matrix], block, block.kv_head,
                            warp_row, work.slice, kNoSplit);
    } else {
      for_each_kept(block, [](const float4& own, float4& kept) { kept = own; });
    }
    __syncwarp();
  }

  // Calls copy(own, kept) with each four of this thread's sums, and their place between two chunks.
  template <class Copy>
  FLASH_EXT_DEVICE void for_each_kept(const Block& block, Copy copy) {
    constexpr int kFours = kWidestSlice / 8;
    const int64_t group = block.sequence * args.problem.heads_kv + block.kv_head - args.chunk.groups.begin;
    const int64_t key_block = group * args.schedule.order.blocks + block.first_row / Shared::kTiles.rows();
    const int64_t owner =
        (key_block * block.split.count + block.split.index) * Shared::kTiles.consumers + index;
    auto* const kept = reinterpret_cast<float4(*)[kWarpgroupThreads]>(args.stored.sums) + owner * kFours;
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      auto& [a, b, c, d] = sum.blocks[0][four];
      float4 own{a, b, c, d};
      copy(own, kept[four][threadIdx.x % kWarpgroupThreads]);
      a = own.x, b = own.y, c = own.z, d = own.w;
    }
  }
};

template <DType kType>
using StoredRoles = Roles<kStoredTiles.consumers, StoredProducer<kType>, StoredConsumer<kType>, true>;

// The width only gives each instance a kernel of its own.
template <DType kType, int kWidth>
__global__ void __launch_bounds__(StoredRoles<kType>::kThreads, 1)
    stored_backward_kernel(const __grid_constant__ StoredArgs args) {
  StoredRoles<kType>::template run<StoredShared<kType>>(args);
}

}  // namespace flash_ext::attention::sm90
