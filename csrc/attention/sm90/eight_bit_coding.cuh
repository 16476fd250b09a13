// Rounds Q, K and V to their codes (model/eight_bit_codes.h), in one launch.
#pragma once

#include "attention/sm90/eight_bit_rows.cuh"

namespace flash_ext::attention::sm90::coding {

// Unlike fmaxf, it keeps a NaN.
struct Largest {
  static FLASH_EXT_DEVICE float combine(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

FLASH_EXT_DEVICE float largest_in(const Channels& values) {
  float so_far = 0.f;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) so_far = Largest::combine(so_far, fabsf(values[i]));
  return so_far;
}

FLASH_EXT_DEVICE float scale_for(float largest) { return Largest::combine(largest, 1e-30f) / 127; }

// value_of(i) is the i-th of eight adjacent values.
template <class ValueOf>
FLASH_EXT_DEVICE void write_codes(int8_t* to, float scale, ValueOf value_of, float zero = 0.f) {
  constexpr float kWhole =
      0x1.8p23f;  // Floats near it are the integers, so adding it rounds into the low byte.
  const float inverse = fast_reciprocal(scale);
  const auto code = [&](int i) { return __float_as_uint(fmaf(value_of(i), inverse, kWhole + zero)); };
  const auto two = [&](int i) { return __byte_perm(code(i), code(i + 1), 0x40); };
  *reinterpret_cast<uint2*>(to) = {__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410)};
}

FLASH_EXT_DEVICE Channels channels_of(const float* of_head, int first) {
  const float4* const halves = reinterpret_cast<const float4*>(of_head + first);
  const float4 a = halves[0], b = halves[1];
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

// The square root of one spread over another. Swapped, they give its inverse.
FLASH_EXT_DEVICE Channels balance_of(const ChannelStatistics& over, const ChannelStatistics& under,
                                     int first) {
  Channels result = channels_of(over.spread, first);
  const Channels divisors = channels_of(under.spread, first);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) result[i] = rsqrtf(divisors[i] * fast_reciprocal(result[i]));
  return result;
}

template <DType kType>
FLASH_EXT_DEVICE void code_queries(const ForwardParams& params, const BlockPlace& place, int head) {
  const Problem& problem = params.problem;
  const int channel = threadIdx.x % kLanesPerRow * kOwn;
  const auto row_of = [&](int j) {
    return place.first_row + j * (kRows / kOwn) + static_cast<int>(threadIdx.x / kLanesPerRow);
  };
  uint4 pieces[kOwn];
#pragma unroll
  for (int j = 0; j < kOwn; ++j) {
    const bool exists = row_of(j) < place.band.rows;
    pieces[j] = read_piece(exists ? params.q.at(place.row_origin, head, row_of(j)) : nullptr, channel,
                           problem.dims.qk);
  }
  const HeadStatistics& statistics = params.codes.statistics_of(place.sequence, head / problem.group_size());
  const Channels balance = balance_of(statistics.k, statistics.q, channel),
                 key_mean = channels_of(statistics.k.mean, channel);
  const CodeTiles<QueryTile>& tiles = params.codes.queries;

#pragma unroll
  for (int j = 0; j < kOwn; ++j) {
    const int row = row_of(j);
    if (row / kCodeQueries * kCodeQueries >= place.band.rows) break;
    Channels query = widened<kType>(pieces[j]);
    Floats<1> offset{};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) offset[0] += query[i] * key_mean[i], query[i] *= balance[i];
    offset = across_lanes<Sum>(offset, kLanesPerRow);
    const float largest = across_lanes<Largest>(Floats<1>{largest_in(query)}, kLanesPerRow)[0];
    const float scale = isfinite(largest) ? scale_for(largest) : 1.f;
    QueryTile& tile = tiles.data[tiles.index_of(place.sequence, place.row_origin, head, row)];
    write_codes(tile.codes.at(row % kCodeQueries, channel), scale, [&](int i) { return query[i]; });
    if (channel == 0) {
      tile.codes.scales[row % kCodeQueries] = scale;
      tile.score_offsets[row % kCodeQueries] = isfinite(largest) ? offset[0] : NAN;
    }
  }
}

// A thread's share of a tile of keys or values, adjusted. Keys that no query sees are zeros.
template <DType kType>
class KeyRows {
 public:
  template <class KeyOf>
  FLASH_EXT_DEVICE KeyRows(const ForwardParams& params, const BlockPlace& place, int head, Operand operand,
                           int channel, KeyOf key_of) {
    const HalfTensor& tensor = operand == kKeys ? params.k : params.v;
    const int width = operand == kKeys ? params.problem.dims.qk : params.problem.dims.v;
    const uint16_t* const first = tensor.at(place.row_origin, head, place.first_row);
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const bool exists = place.first_row + key_of(j) < place.band.rows;
      pieces_[j] = read_piece(exists ? first + key_of(j) * tensor.row_stride : nullptr, channel, width);
    }
    const HeadStatistics& statistics = params.codes.statistics_of(place.sequence, head);
    const Range seen = statistics.seen;
    mean_ = channels_of(operand == kKeys ? statistics.k.mean : statistics.v.mean, channel);
    factor_ = operand == kKeys ? balance_of(statistics.q, statistics.k, channel)
                               : channels_of(statistics.v.spread, channel);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) factor_[i] = operand == kKeys ? factor_[i] : fast_reciprocal(factor_[i]);
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const int key = place.first_row + key_of(j);
      is_seen_[j] = seen.holds({key, key + 1}) && !is_masked(params, place.sequence, head, key);
    }
  }

  FLASH_EXT_DEVICE float operator()(int j, int i) const {
    return is_seen_[j] ? (widened<kType>(pieces_[j])[i] - mean_[i]) * factor_[i] : 0.f;
  }

  // Of the whole tile, and of the warps whose index is this one's modulo 4.
  FLASH_EXT_DEVICE void find_largest(float& of_tile, float& of_group) {
    __shared__ float of_warps[kThreads / 32];
    Floats<1> largest{};
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) largest[0] = Largest::combine(largest[0], fabsf((*this)(j, i)));
    }
    largest = across_lanes<Largest>(largest, 32);
    const int warp = threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) of_warps[warp] = largest[0];
    __syncthreads();  // Everyone waits for every warp's largest.
    of_group = Largest::combine(of_warps[warp], of_warps[warp ^ 4]);
    of_tile = across_lanes<Largest>(Floats<1>{of_warps[threadIdx.x % 8]}, 8)[0];
  }

 private:
  uint4 pieces_[kOwn];
  Channels mean_, factor_;
  bool is_seen_[kOwn];
};

// A warp's keys are pairs that lie 16 apart, so they all have one scale.
template <DType kType>
FLASH_EXT_DEVICE void code_keys(const ForwardParams& params, const BlockPlace& place, int head,
                                KeyCodes& tile) {
  const int channel = threadIdx.x % kLanesPerRow * kOwn;
  const auto key_of = [&](int j) {
    return j * (kRows / kOwn) + static_cast<int>(threadIdx.x / kLanesPerRow);
  };
  KeyRows<kType> keys(params, place, head, kKeys, channel, key_of);
  float of_tile, of_group;
  keys.find_largest(of_tile, of_group);
  const float scale = scale_for(of_group);
#pragma unroll
  for (int j = 0; j < kOwn; ++j)
    write_codes(tile.at(key_of(j), channel), scale, [&](int i) { return keys(j, i); });
  if (threadIdx.x % 32 == 0 && threadIdx.x < 128)
    tile.scales[threadIdx.x / 32] = isfinite(of_tile) ? scale : NAN;
  if (threadIdx.x < sizeof(tile.unused) / sizeof(float)) tile.unused[threadIdx.x] = 0.f;
}

// Adjacent lanes take adjacent columns of the transposed tile.
template <DType kType>
FLASH_EXT_DEVICE void code_values(const ForwardParams& params, const BlockPlace& place, int head,
                                  KeyAndValueCodes& tile) {
  const int channel = threadIdx.x / kLanesPerRow * kOwn, col = threadIdx.x % kLanesPerRow * kOwn;
  KeyRows<kType> values(params, place, head, kValues, channel,
                        [&](int j) { return ValueCodes::key_in(col + j); });
  float of_tile, of_group;
  values.find_largest(of_tile, of_group);
  const float scale = scale_for(of_tile);
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    write_codes(
        tile.values.at(channel + i, col), scale, [&](int j) { return values(j, i); }, ValueCodes::kZero);
  if (threadIdx.x == 0) tile.keys.scale_of_values = isfinite(scale) ? scale : NAN;
}

// The first CTAs take a block of queries each, and the rest a block of keys or of values.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 3)
    coding_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Schedule query_blocks,
                  const __grid_constant__ Schedule key_blocks) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  const unsigned query_ctas = query_blocks.slots * problem.heads_q;
  if (blockIdx.x < query_ctas) {
    const BlockPlace place = query_blocks.place_of(blockIdx.x / problem.heads_q);
    if (place.exists()) code_queries<kType>(params, place, blockIdx.x % problem.heads_q);
    return;
  }
  const unsigned index = blockIdx.x - query_ctas, head = index / 2 % problem.heads_kv;
  const BlockPlace place = key_blocks.place_of(index / 2 / problem.heads_kv);
  if (!place.exists() || place.band.cols == 0) return;  // A sequence without queries has no statistics.
  const CodeTiles<KeyAndValueCodes>& tiles = params.codes.keys;
  KeyAndValueCodes& tile =
      tiles.data[tiles.index_of(place.sequence, place.row_origin, head, place.first_row)];
  index % 2 == 0 ? code_keys<kType>(params, place, head, tile.keys)
                 : code_values<kType>(params, place, head, tile);
}

template <DType kType>
Status make_codes(const ForwardParams& params, const Schedule& query_blocks, const Schedule& key_blocks,
                  cudaStream_t stream) {
  const Problem& problem = params.problem;
  const unsigned ctas = query_blocks.slots * problem.heads_q + 2u * key_blocks.slots * problem.heads_kv;
  return launch<coding_kernel<kType>>({ctas, kThreads}, stream, params, query_blocks, key_blocks);
}

}  // namespace flash_ext::attention::sm90::coding
