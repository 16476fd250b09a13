// Each thread expands a few words. Neighbouring threads take neighbouring words, so stores are whole lines.
#include "common/integer.h"
#include "common/launch.cuh"
#include "int4/format.cuh"
#include "int4/int4.h"

namespace flash_ext {
namespace {

constexpr uint32_t kThreads = 256, kWordsPerThread = 4;

struct DequantizeParams {
  Int4Rows source;
  Rows out;
  int width;
  RowPieces words;
  Divisor words_per_group;
  uint32_t groups_per_row;
};

template <class Scale, class Out>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ DequantizeParams p) {
  const auto id_of = [](uint32_t k) { return (blockIdx.x * kWordsPerThread + k) * kThreads + threadIdx.x; };
  const bool symmetric = p.source.offset == nullptr;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  uint32_t words[kWordsPerThread];
  Scale scales[kWordsPerThread], offsets[kWordsPerThread] = {};
#pragma unroll
  for (uint32_t k = 0; k < kWordsPerThread; ++k) {
    const uint32_t id = min(id_of(k), p.words.count - 1);
    const auto [row, word] = p.words.per_row.divide(id);
    const uint32_t group = row * p.groups_per_row + p.words_per_group.divide(word).quotient;
    words[k] = p.source.packed[id];
    scales[k] = static_cast<const Scale*>(p.source.scale)[group];
    if (!symmetric) offsets[k] = static_cast<const Scale*>(p.source.offset)[group];
  }

  const float limit = largest_finite(p.out.dtype);
#pragma unroll
  for (uint32_t k = 0; k < kWordsPerThread; ++k) {
    const auto [row, word] = p.words.per_row.divide(id_of(k));
    const GroupCoding coding = {scales[k], offsets[k], symmetric ? kSymmetricZeroCode : 0.0f};
    const Row<Out> out(p.out, flat_index(row), id_of(k) < p.words.count ? p.width : 0);
    out.store(word * kVectorSize, decode<Scale>(words[k], coding, limit));
  }
}

template <class Scale>
Status launch_for(const DequantizeParams& params, cudaStream_t stream) {
  const LaunchShape shape = {ceil_div(params.words.count, kThreads * kWordsPerThread), kThreads};
  if (params.out.is_aligned_as(kDTypeOf<Scale>))
    return launch<dequantize<Scale, Scale>>(shape, stream, params);
  if (params.out.aligned) return launch<dequantize<Scale, AnyType>>(shape, stream, params);
  return launch<dequantize<Scale, Unaligned>>(shape, stream, params);
}

}  // namespace

Status dequantize_int4(const RowSpace& space, const Int4Rows& source, const Rows& out, cudaStream_t stream) {
  const DequantizeParams params = {source,
                                   out,
                                   space.width,
                                   RowPieces(space.count, ceil_div(space.width, kVectorSize)),
                                   Divisor(ceil_div(source.group_size, kVectorSize)),
                                   static_cast<uint32_t>(ceil_div(space.width, source.group_size))};
  if (source.dtype == DType::kFloat16) return launch_for<__half>(params, stream);
  if (source.dtype == DType::kBFloat16) return launch_for<__nv_bfloat16>(params, stream);
  return launch_for<float>(params, stream);
}

}  // namespace flash_ext
