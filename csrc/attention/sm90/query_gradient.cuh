// dQ in a launch that holds keys. It sums over both consumers' keys, so they pass their dS^T through shared
// memory. Each then makes half of the step's dQ and adds it to fp32 sums in global memory.
//
// That happens a step late. So neither consumer waits for the other, and they can stay half a step apart.
#pragma once

#include "attention/sm90/backward_shared.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
class QueryGradient {
 public:
  using Shared = BackwardShared<Config>;
  static constexpr int kSide = 64;  // of a consumer's half: queries and channels
  using Half = Accumulator<kSide>;

  FLASH_EXT_DEVICE QueryGradient(const BackwardArgs& args, Shared& shared, int consumer)
      : args_(args), shared_(shared), consumer_(consumer) {}

  FLASH_EXT_DEVICE void pass_on(const RegisterOperand<Config::kType, Config::kTiles.cols>& gradient) {
    static_assert(Config::kTiles.consumers == 2 &&
                  Config::kTiles.cols * Config::kDims.qk == 2 * kSide * kSide);
    writer_.acquire(shared_.ds_ring);
    shared_.ds[writer_.stage][consumer_].write(gradient, row_of_warp());
    writer_.publish(shared_.ds_ring);
  }

  // Starts the product for the oldest dS.
  FLASH_EXT_DEVICE void start(Half& half, int held_stage) {
    reader_.wait(shared_.ds_ring);
    start_transposed_product<Config::kType, 2>(
        half,
        [&](int owner) -> auto& {
          return shared_.ds[reader_.stage][owner].template columns<kSide>(first_query());
        },
        [&](int owner) -> auto& {
          return shared_.held_qk[Shared::held_slot(owner, held_stage)].template columns<kSide>(
              first_channel());
        });
  }

  // The sums are in the order of a fragment, so each instruction adds 512 adjacent bytes.
  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish(Half& half) {
    wait_for<kNewerProducts>(half);
    reader_.release(shared_.ds_ring);
    if (__all_sync(kWholeWarp, sums_ == nullptr)) return;
#pragma unroll
    for (int piece = 0; piece < kSide / 8; ++piece) {
      const auto& [a, b, c, d] = half.blocks[0][piece];
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums_ + piece * 128),
                   "f"(a), "f"(b), "f"(c), "f"(d)
                   : "memory");
    }
  }

  // Says where the next `finish` adds to.
  FLASH_EXT_DEVICE void aim(const Block& block, int head, int tile_col) {
    const Problem& problem = args_.params.problem;
    const int query = tile_col + first_query() + row_of_warp();
    sums_ = args_.tensors.dq_sums.at(padded_origin(problem, block.sequence, block.col_origin), head, query) +
            (first_channel() * 16 + threadIdx.x % 32 * 4);
    if (query >= block.band.cols || first_channel() >= problem.dims.qk) sums_ = nullptr;
  }

 private:
  static constexpr bool kSplitsQueries = Config::kTiles.cols > kSide;
  FLASH_EXT_DEVICE int first_query() const { return kSplitsQueries ? consumer_ * kSide : 0; }
  FLASH_EXT_DEVICE int first_channel() const { return kSplitsQueries ? 0 : consumer_ * kSide; }

  const BackwardArgs& args_;
  Shared& shared_;
  const int consumer_;
  RingWriter<Shared::kDsStages> writer_;
  RingReader<Shared::kDsStages> reader_;
  float* sums_;  // null when this warp's part is all padding
};

}  // namespace flash_ext::attention::sm90
