// Adds a bias to scores, after multiplying them by `factor`.
#pragma once

#include "attention/tile/score_tile.cuh"

namespace flash_ext::attention {

FLASH_EXT_DEVICE void add_entry(float& score, float factor, float entry, const Bias& bias) {
  score = fmaf(entry <= bias.lowest ? 0.f : score, factor, entry);
}

template <int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void add_from_table(Fragment<16, kWidth>& scores, const ScoreTile& tile,
                                     const BiasTable& table, float factor) {
  static_assert(kWidth <= BiasTable::kSpareColumns);
  const float* const first =
      table.data + table.index_of(tile.block.sequence, tile.head, tile.warp_row, tile.col);
  const float4* const own = opaque(reinterpret_cast<const float4*>(first) + threadIdx.x % 32);
#pragma unroll
  for (int eight = 0; eight < kWidth / 8; ++eight) {
    const float4 loaded = __ldca(own + 32 * eight);
    const float entries[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) add_entry(scores.blocks[0][eight][i], factor, entries[i], tile.options.bias);
  }
}

// For a kernel that is never given one.
struct NoBias {
  template <class Scores, class ScoreTile>
  FLASH_EXT_DEVICE void add_to(Scores&, const ScoreTile&, float) const {}
};

// Reads each entry where it is used.
struct BiasInMemory {
  template <class Scores, class ScoreTile>
  FLASH_EXT_DEVICE void add_to(Scores& scores, const ScoreTile& tile, float factor) const {
    const Bias& bias = tile.options.bias;
    const BiasTable& table = ScoreTile::kRowsAreQueries ? bias.by_query : bias.by_key;
    if (table.data != nullptr) return add_from_table(scores, tile, table, factor);
    const auto add_half = [&](DType type) {
      tile.template with_entries<uint16_t>(scores, bias, [&](float& score, uint16_t bits) {
        add_entry(score, factor, widen(bits, type), bias);
      });
    };
    if (bias.dtype == DType::kFloat32) {
      tile.template with_entries<float>(
          scores, bias, [&](float& score, float entry) { add_entry(score, factor, entry, bias); });
    } else if (bias.dtype == DType::kBFloat16) {
      add_half(DType::kBFloat16);
    } else {
      add_half(DType::kFloat16);
    }
  }
};

// For 16 queries that meet their keys from last to first. It hides the wait for memory: the next tile goes to
// L2 and, with kRoom for them, this tile's 16-bit entries go to registers while its scores are being made.
template <int kWidth, bool kRoom>
class BiasReadEarly {
 public:
  FLASH_EXT_DEVICE void read(const ScoreTile<true>& tile) {
    constexpr int kBytesPerRequest = 64;
    const Bias& bias = tile.options.bias;
    if (!bias.in_pairs || bias.by_query.data != nullptr) return;
    const int size = bias.dtype == DType::kFloat32 ? 4 : 2, lane = threadIdx.x % 4;
    const char* rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows[r] = opaque(static_cast<const char*>(bias.data) + (tile.start_of_row(bias, r) + tile.col) * size);
    }
    if (in_registers(tile)) {
#pragma unroll
      for (int piece = 0; piece < kWidth / 8; ++piece) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          pairs_[r][piece] = __ldca(reinterpret_cast<const uint32_t*>(rows[r]) + lane + piece * 4);
        }
      }
    }
#pragma unroll
    for (int first = 0; first < kWidth * 4; first += 4 * kBytesPerRequest) {
      const int byte = first + lane * kBytesPerRequest;
      if (tile.col < kWidth || byte >= kWidth * size) continue;
#pragma unroll
      for (const char* row : rows) prefetch_to_l2(row + (byte - kWidth * size));
    }
    __syncwarp();
  }

  FLASH_EXT_DEVICE void add_to(Fragment<16, kWidth>& scores, const ScoreTile<true>& tile,
                               float factor) const {
    const Bias& bias = tile.options.bias;
    const auto add_half = [&](DType type) {
      scores.for_each([&](float& score, int r, int c) {
        const uint32_t pair = pairs_[r][c / 2];
        const float2 entries = type == DType::kBFloat16 ? unpack_pair<DType::kBFloat16>(pair)
                                                        : unpack_pair<DType::kFloat16>(pair);
        add_entry(score, factor, c % 2 == 0 ? entries.x : entries.y, bias);
      });
    };
    if (!in_registers(tile)) {
      BiasInMemory{}.add_to(scores, tile, factor);
    } else if (bias.dtype == DType::kBFloat16) {
      add_half(DType::kBFloat16);
    } else {
      add_half(DType::kFloat16);
    }
  }

 private:
  static FLASH_EXT_DEVICE bool in_registers(const ScoreTile<true>& tile) {
    const Bias& bias = tile.options.bias;
    return kRoom && bias.in_pairs && bias.dtype != DType::kFloat32 &&
           tile.col + kWidth <= tile.block.band.cols;
  }

  uint32_t pairs_[2][kWidth / 8] = {};
};

}  // namespace flash_ext::attention
