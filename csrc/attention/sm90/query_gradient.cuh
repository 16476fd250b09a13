// dQ in a launch that holds keys. It sums over both consumers' keys, so they pass their dS^T through shared
// memory. Each then makes a share of dQ and adds it to fp32 sums in global memory: half of a step's queries,
// half of its channels or, where those are too few, all of every other step.
//
// That happens a step late, so that neither consumer waits for the other. A block that has all the keys of
// its sequence needs no sums, and stores dQ itself.
#pragma once

#include "attention/sm90/backward_shared.cuh"

namespace flash_ext::attention::sm90 {

template <class Config>
class QueryGradient {
 public:
  using Shared = BackwardShared<Config>;
  static constexpr int kQueries = kWarpgroupRows;
  static constexpr int kChannels = Shared::kDqChannels;
  using Share = Accumulator<kChannels>;
  using Rounded = RegisterOperand<Config::kType, Config::kTiles.cols>;

  FLASH_EXT_DEVICE QueryGradient(const BackwardArgs& args, Shared& shared, int consumer)
      : args_(args), shared_(shared), consumer_(consumer) {}

  FLASH_EXT_DEVICE void start_block(const Block& block) {
    const int origin = padded_origin(args_.params.problem, block.sequence, block.col_origin);
    const int query = first_query() + row_of_warp();
    sums_ =
        args_.tensors.dq_sums.at(origin, block.head, query) + (first_channel() * 16 + threadIdx.x % 32 * 4);
    const int first_key = rows_of(block, consumer_).begin + row_of_warp();
    has_padding_ = __any_sync(kWholeWarp, first_key < 0 || first_key + 16 > block.band.rows);
    queries_ = has_all_keys(block) ? 0 : block.band.cols - query;
  }

  // Waits for the consumers that read this buffer two steps ago to finish their products.
  FLASH_EXT_DEVICE void write(Rounded& gradient, int own_piece, const Block& block) {
    if (__builtin_expect(has_padding_, false)) clear_padding(gradient, block);
    writer_.acquire(shared_.ds_ring);
    shared_.ds[writer_.stage][consumer_].write(gradient, own_piece);
  }

  // Lets the consumers that wait in `start` read this warp's dS. It waits for the write to land, so it is
  // best called under a product.
  FLASH_EXT_DEVICE void publish() { writer_.publish(shared_.ds_ring); }

  // Whether this consumer has a share of the oldest dS. If not, it moves on to the next.
  FLASH_EXT_DEVICE bool claim() {
    if (!Shared::kAlternates || reader_.stage == consumer_) return true;
    reader_.advance();
    return false;
  }

  // Waits for both consumers to publish the oldest dS, and starts the product for it.
  FLASH_EXT_DEVICE void start(Share& share, int held_stage) {
    reader_.wait(shared_.ds_ring);
    start_transposed_product<Config::kType, 2>(
        share,
        [&](int owner) -> auto& {
          return shared_.ds[reader_.stage][owner].template columns<kQueries>(first_query());
        },
        [&](int owner) -> auto& {
          return shared_.held_qk[Shared::held_slot(owner, held_stage)].template columns<kChannels>(
              first_channel());
        });
  }

  // Waits for that product, frees its dS for both consumers' `write`, and adds the share to the sums.
  template <int kNewerProducts>
  FLASH_EXT_DEVICE void finish(Share& share, const Block& block) {
    const HeadTensor<float>& all = args_.tensors.dq_sums;
    float* const sums = sums_ + member_ * all.head_stride + int64_t{col_} * static_cast<int>(all.row_stride);
    const int channels =
        __all_sync(kWholeWarp, col_ < queries_) ? args_.params.problem.dims.qk - first_channel() : 0;
    wait_for<kNewerProducts>(share);
    reader_.release(shared_.ds_ring);
    // Nearly always the first, which spares each addition its branch.
    if (channels >= kChannels) {
      add(share, sums, kChannels);
    } else if (uniform(has_all_keys(block))) {
      store(share, block);
    } else {
      add(share, sums, channels);
    }
  }

  // Says where the next `finish` adds to.
  FLASH_EXT_DEVICE void aim(int member, int col) { member_ = member, col_ = col; }

 private:
  // A key of padding is all zeros, but its dS may have overflowed, which would put NaN into dQ.
  FLASH_EXT_DEVICE void clear_padding(Rounded& gradient, const Block& block) const {
    const auto coords =
        FragmentCoords::of_warp(rows_of(block, consumer_).begin + row_of_warp(), 0, Destination::lane() & 31);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t kept = static_cast<unsigned>(coords.row(r)) < block.band.rows ? ~0u : 0u;
#pragma unroll
      for (auto& words : gradient.blocks[0]) words[r] &= kept, words[r + 2] &= kept;
    }
  }

  FLASH_EXT_DEVICE bool has_all_keys(const Block& block) const {
    return block.band.rows <= args_.tensors.most_unsummed_keys;
  }

  FLASH_EXT_DEVICE void store(Share& share, const Block& block) const {
    HalfTensor dq = args_.params.dq;
    dq.data += first_channel();
    share.for_each([&](float& x, int, int) { x *= args_.params.gradient_scale; });
    store_rounded<Config::kType>(
        share, dq,
        {block.col_origin, block.head + member_, col_ + first_query() + row_of_warp(), block.band.cols,
         args_.params.problem.dims.qk - first_channel()});
    __syncwarp();  // Or ptxas takes the caller's loop for divergent.
  }

  // The sums are in the order of a fragment, so each instruction adds 512 adjacent bytes.
  static FLASH_EXT_DEVICE void add(const Share& share, float* sums, int channels) {
#pragma unroll
    for (int piece = 0; piece < kChannels / 8; ++piece) {
      if (piece * 8 >= channels) break;
      add_four(sums + piece * 128, share.blocks[0][piece]);
    }
  }

  FLASH_EXT_DEVICE int first_query() const { return Shared::kSplitsQueries ? consumer_ * kQueries : 0; }
  FLASH_EXT_DEVICE int first_channel() const {
    return kChannels < Config::kDims.qk ? consumer_ * kChannels : 0;
  }

  const BackwardArgs& args_;
  Shared& shared_;
  const int consumer_;
  RingWriter<Shared::kDsStages> writer_;
  RingReader<Shared::kDsStages> reader_;
  float* sums_;  // this thread's, for the group's first head and a tile at query 0
  int queries_;  // that have sums, from this warp's first in that tile
  int member_, col_;
  bool has_padding_;  // among this warp's keys
};

}  // namespace flash_ext::attention::sm90
