// A team quantizes one group. Each thread takes a span of 32 adjacent elements, which spreads the cost of the
// group's divisions and gives it 16 bytes of codes to store.
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/unaligned_span.cuh"
#include "int4/format.cuh"
#include "int4/int4.h"
#include "int4/scale_search.cuh"

namespace flash_ext {
namespace {

constexpr int kSpanVectors = 4, kSpan = kSpanVectors * kVectorSize;
constexpr int kBlockThreads = 128, kMaxThreads = 512;

struct QuantizeParams {
  RowSpace space;
  Rows x;
  Int4Rows result;
  RowPieces groups;
  bool aligned_words;  // every span's four words are whole and start on 16 bytes
};

template <class T>
struct Span {
  int first;
  RawVector<T> raw[kSpanVectors];

  FLASH_EXT_DEVICE int column(int k) const { return first + k * kVectorSize; }
};

// 16-bit values are compared two at a time, or instructions rather than memory would bound the kernel.
template <class T>
FLASH_EXT_DEVICE void widen_by_pairs(Floats<2>& bounds, const Row<T>& x, const Span<T>& span) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  Pair low = reinterpret_cast<const Pair&>(span.raw[0].words[0]), high = low;
#pragma unroll
  for (int k = 0; k < kSpanVectors; ++k) {
    if (!x.holds(span.column(k))) break;
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) {
      low = __hmin2_nan(low, reinterpret_cast<const Pair&>(span.raw[k].words[i]));
      high = __hmax2_nan(high, reinterpret_cast<const Pair&>(span.raw[k].words[i]));
    }
  }
  widen_bounds(bounds, __hmin_nan(low.x, low.y), __hmax_nan(high.x, high.y));
}

template <class T>
FLASH_EXT_DEVICE void widen_bounds(Floats<2>& bounds, const Row<T>& x, const Span<T>& span) {
  if (!x.holds(span.first)) return;
  if constexpr (sizeof(T) == 2) {
    widen_by_pairs(bounds, x, span);
  } else {
#pragma unroll
    for (int k = 0; k < kSpanVectors; ++k) {
      if (!x.holds(span.column(k))) break;
      const Vector values = x.unpack(span.raw[k]);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) widen_bounds(bounds, values[i], values[i]);
    }
  }
}

// Past the row's end an aligned span holds zeros, which add nothing, and an unaligned one repeats its first.
template <bool kAligned, class T>
FLASH_EXT_DEVICE uint32_t squared_misses(const Row<T>& x, const Span<T>& span, int end,
                                         float ticks_per_unit) {
  uint32_t sum = 0;
#pragma unroll
  for (int k = 0; k < kSpanVectors; ++k) {
    const Vector values = x.unpack(span.raw[k]);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum += squared_miss(values[i], ticks_per_unit);
  }
  const uint32_t repeats = kAligned ? 0 : clamped(span.first + kSpan - end, 0, kSpan);
  return sum - repeats * squared_miss(x.unpack(span.raw[0])[0], ticks_per_unit);
}

template <bool kAligned, class T>
FLASH_EXT_DEVICE void store_codes(const Row<T>& x, const Span<T>& span, const GroupCoding& coding,
                                  uint32_t* row_words, int width, bool aligned_words) {
  uint32_t words[kSpanVectors];
  if (is_ordinary(coding.scale, x.dtype())) {
    const float inverse = __frcp_rn(coding.scale);
#pragma unroll
    for (int k = 0; k < kSpanVectors; ++k) words[k] = encode_ordinary(x.unpack(span.raw[k]), coding, inverse);
  } else {
#pragma unroll
    for (int k = 0; k < kSpanVectors; ++k) words[k] = encode(x.unpack(span.raw[k]), coding);
  }

  uint32_t* destination = row_words + span.first / kVectorSize;
  if constexpr (!kAligned) {
    if (span.first + kSpan > width) {  // Only such rows can end inside a word.
#pragma unroll
      for (int k = 0; k < kSpanVectors; ++k) {
        const int codes = max(width - span.column(k), 0);
        if (codes < kVectorSize) words[k] &= (1u << codes * kCodeBits) - 1;
      }
    } else if (offset_in_chunk(destination) != 0) {
      return store_across_chunks<kSpanVectors, 4>(reinterpret_cast<char*>(destination), words);
    } else {
      aligned_words = true;
    }
  }
  if (aligned_words) return store_16_bytes(reinterpret_cast<char*>(destination), words);
#pragma unroll
  for (int k = 0; k < kSpanVectors; ++k) {
    if (x.holds(span.column(k))) destination[k] = words[k];
  }
}

// The search needs registers more than it needs a second block on its SM.
template <class T, bool kAligned, bool kSymmetric>
__global__ void __launch_bounds__(kMaxThreads, kSymmetric ? 1 : 0)
    quantize(const __grid_constant__ QuantizeParams p) {
  const Int4Rows& result = p.result;
  const uint32_t group = blockIdx.x * blockDim.y + threadIdx.y;
  const auto [row, group_in_row] = p.groups.per_row.divide(group);
  const int begin = group_in_row * result.group_size;
  const int end = group < p.groups.count ? min(begin + result.group_size, p.space.width) : 0;
  const RowIndex index = p.space.locate(row);
  const Row<T> x(p.x, index, end);
  const char* row_start = p.x.start(index);
  const auto load_span = [&](int first) {
    Span<T> span = {first, {}};
    if constexpr (kAligned) {
#pragma unroll
      for (int k = 0; k < kSpanVectors; ++k) span.raw[k] = x.load(span.column(k));
    } else if (x.holds(first)) {
      load_unaligned_span(row_start, p.space.width, first, span.raw);
    }
    return span;
  };
  uint32_t* row_words = result.packed + uint64_t{row} * ceil_div<uint32_t>(p.space.width, kVectorSize);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  // The first span stays in registers. Only a group of over 16,384 elements has more, which are read again.
  const Span<T> kept = load_span(begin + threadIdx.x * kSpan);
  const int step = blockDim.x * kSpan;
  Floats<2> bounds = {-INFINITY, -INFINITY};
  widen_bounds(bounds, x, kept);
#pragma unroll 1
  for (int first = kept.first + step; first < end; first += step) widen_bounds(bounds, x, load_span(first));
  TeamReducer team;
  bounds = team.reduce<Max>(bounds);
  if (!kSymmetric && !x.holds(kept.first)) return;

  const auto as_stored = [&](float scale) { return x.rounded(Vector{scale})[0]; };
  GroupCoding coding = coding_for(-bounds[0], bounds[1], kSymmetric, x.dtype());
  coding.scale = as_stored(coding.scale);
  if constexpr (kSymmetric) {
    const auto misses_of_group = [&](float ticks_per_unit) {
      uint64_t sum = squared_misses<kAligned>(x, kept, end, ticks_per_unit);
#pragma unroll 1
      for (int first = kept.first + step; first < end; first += step)
        sum += squared_misses<kAligned>(x, load_span(first), end, ticks_per_unit);
      return exact_sum(team, sum);
    };
    coding.scale = scale_of_least_error(coding.scale, -bounds[0], bounds[1], as_stored, misses_of_group);
    if (!x.holds(kept.first)) return;
  }
  if (threadIdx.x == 0) {
    store_parameter(result.scale, group, x.dtype(), coding.scale);
    if (!kSymmetric) store_parameter(result.offset, group, x.dtype(), coding.offset);
  }

#pragma unroll 1
  for (Span<T> span = kept;; span = load_span(span.first + step)) {
    store_codes<kAligned>(x, span, coding, row_words, p.space.width, p.aligned_words);
    if (span.first + step >= end) break;
  }
}

}  // namespace

Status quantize_int4(const RowSpace& space, const Rows& x, const Int4Rows& result, cudaStream_t stream) {
  const RowPieces groups(space.count, ceil_div(space.width, result.group_size));
  const bool aligned_words = ceil_div(space.width, kVectorSize) % kSpanVectors == 0 &&
                             reinterpret_cast<uintptr_t>(result.packed) % 16 == 0;
  const int spans = ceil_div(min_of(result.group_size, space.width), kSpan);
  const dim3 block = team_block(min_of(spans, kMaxThreads), kBlockThreads);
  const LaunchShape shape = {ceil_div(groups.count, block.y), block};
  const QuantizeParams params = {space, x, result, groups, aligned_words};
  const auto run = [&](auto type) {
    using T = decltype(type);
    if (result.offset == nullptr) {
      return x.aligned ? launch<quantize<T, true, true>>(shape, stream, params)
                       : launch<quantize<T, false, true>>(shape, stream, params);
    }
    return x.aligned ? launch<quantize<T, true, false>>(shape, stream, params)
                     : launch<quantize<T, false, false>>(shape, stream, params);
  };
  if (x.dtype == DType::kFloat32) return run(float{});
  return x.dtype == DType::kFloat16 ? run(__half{}) : run(__nv_bfloat16{});
}

}  // namespace flash_ext
