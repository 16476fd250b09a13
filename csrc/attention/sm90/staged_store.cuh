// Results on their way out. A warp puts its rows in a buffer of its own, and TMA writes them while the warp
// goes on. Stores from registers would hold it for thousands of cycles.
#pragma once

#include "attention/sm90/roles.cuh"
#include "attention/sm90/tma.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::sm90 {

template <DType kType, int kWidth, int kConsumers>
class Staging {
 public:
  using Tile = SharedTile<kType, 16, kWidth>;
  static constexpr bool kExists = true;

  static Status describe(CUtensorMap& map, const HalfTensor& tensor, const Problem& problem, int rows,
                         int heads, int width, int pair_shift = 0) {
    return sm90::describe(map, tensor, problem, rows, heads, width, box_of<Tile>(pair_shift));
  }

  template <class Axis>
  FLASH_EXT_DEVICE void store(const Accumulator<kWidth>& values, const Destination& to,
                              const CUtensorMap& map, Axis axis) {
    Tile& tile = tiles_[consumer_warp()];
    const int first_row = uniform(to.warp_row);
    RegisterOperand<kType, kWidth> rounded;
    rounded.pack(values);
    drain();
    tile.write(rounded, Tile::own_piece(0));
    finish_shared_accesses();
    __syncwarp();
    if (cute::elect_one_sync() && to.has_row(first_row)) {
      sm90::store(tile, map, axis.address(to.origin, to.rows, to.head_of(first_row), to.query_of(first_row)));
    }
    __syncwarp();
  }

  // Waits until this warp's buffer has been read. A warp must do so before it ends.
  FLASH_EXT_DEVICE void drain() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  Tile tiles_[4 * kConsumers];
};

struct NoStaging {
  static constexpr bool kExists = false;
  FLASH_EXT_DEVICE void drain() {}
};

// A kernel's shared memory, with staging if the loads leave room for it.
template <class Loads, class Wanted, bool kPossible = true>
struct WithStaging : Loads {
  std::conditional_t<kPossible && sizeof(Loads) + sizeof(Wanted) <= shared_memory_for(Loads::kTiles), Wanted,
                     NoStaging>
      staging;
  static constexpr bool kStages = decltype(staging)::kExists;

  // How `store_gradient` and `store_forward_results` are to write the tensor of `map`.
  template <DType kType, class Axis>
  FLASH_EXT_DEVICE auto store_to(const CUtensorMap& map, Axis axis) {
    if constexpr (kStages) {
      return [this, &map, axis](const auto& values, const HalfTensor&, const Destination& to) {
        staging.store(values, to, map, axis);
      };
    } else {
      return DirectStore<kType>{};
    }
  }
};

}  // namespace flash_ext::attention::sm90
