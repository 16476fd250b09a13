// Appends to an INT4 cache: rounds each block that the new tokens fill, and keeps the first and the latest
// tokens as they are.
//
// A CTA takes one head of a sequence. Where that fills many blocks, further CTAs take those which have only
// new tokens. So just the first CTA touches the sequence's row.
#include "attention/passes/cache_passes.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "int4/format.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;
constexpr int kLanesPerValue = kThreads / kBlockTokens;
static_assert(kVectorSize == kCodesPerWord && kBlockTokens == 2 * kWarpSize);

// A token's channels, wherever they lie. Those past its width are 0.
struct Token {
  const void* data;
  int64_t stride;
  int width;
  DType dtype;

  FLASH_EXT_DEVICE float operator[](int channel) const {
    return channel < width ? load_element(data, channel * stride, dtype) : 0.f;
  }
  FLASH_EXT_DEVICE Vector word(int index) const {
    return make_vector([&](int i) { return (*this)[index * kCodesPerWord + i]; });
  }
};

FLASH_EXT_DEVICE GroupCoding stored_coding(Floats<2> bounds, DType dtype) {
  GroupCoding coding = coding_for(-bounds[0], bounds[1], false, dtype);
  if (dtype == DType::kFloat16) coding.scale = __half2float(__float2half_rn(coding.scale));
  if (dtype == DType::kBFloat16) coding.scale = __bfloat162float(__float2bfloat16_rn(coding.scale));
  return coding;
}

// A scale that was rounded up can carry the largest code past the type's range, and readers do not saturate.
// The scale below it cannot.
FLASH_EXT_DEVICE void store_coding(uint32_t* codings, int index, GroupCoding coding, DType dtype) {
  const int last_bit = dtype == DType::kFloat16 ? 1 << 13 : dtype == DType::kBFloat16 ? 1 << 16 : 1;
  if (fmaf(kLargestCode, coding.scale, coding.offset) > largest_finite(dtype))
    coding.scale = __int_as_float(__float_as_int(coding.scale) - last_bit);
  store_parameter(codings, 2 * index, dtype, coding.scale);
  store_parameter(codings, 2 * index + 1, dtype, coding.offset);
}

struct HeadAppender {
  const AppendParams& params;
  const Int4Cache& cache;
  int sequence, head, row;
  Place origin;  // of the new tokens
  Range slots;   // that they go to
  int start;     // Earlier slots are padding.

  FLASH_EXT_DEVICE void run() const {
    const int first_block = slots.begin / kBlockTokens * kBlockTokens;
    ExactSlots held{{0, 0}, 0};
    if (blockIdx.y == 0) {
      held = cache.slots_at(row, head);
      if (!held.reaches(slots.begin)) {
        held.recent.begin = first_block;
        restore<Cached::kKeys>(first_block), restore<Cached::kValues>(first_block);
      }
    }
    __syncthreads();  // The ring has the old tokens of the first block,
    for (int slot = first_block + blockIdx.y * kBlockTokens; slot + kBlockTokens <= slots.end;
         slot += gridDim.y * kBlockTokens) {
      if (slot + kBlockTokens > start) round_keys(slot), round_values(slot);
    }
    __syncthreads();  // and those have been read.
    if (blockIdx.y > 0) return;

    if (slots.begin <= start) held.first_end = start + kFirstTokens;
    const int recent_begin = max(slots.end - kLeastRecentTokens, 0) / kBlockTokens * kBlockTokens;
    held.recent = {max(held.recent.begin, recent_begin), slots.end};
    keep(slots & held.first(), [&](int slot) { return slot - held.first().begin; });
    keep(slots & Range{recent_begin, slots.end}, ExactSlots::in_ring);
    if (threadIdx.x == 0) cache.slots_at(row, head) = held;
  }

  FLASH_EXT_DEVICE uint32_t* block_of(int slot) const {
    return cache.block_at(params.indices.pages.place_of(sequence, slot), head);
  }

  FLASH_EXT_DEVICE Token token_at(Cached what, int slot) const {
    const Appended& side = params.k_and_v[what == Cached::kValues];
    if (slot < slots.begin)
      return {cache.exact_at(what, row, head, ExactSlots::in_ring(slot)), 1, side.width, params.dtype};
    const auto& tokens = side.tokens;
    const int64_t index = tokens.at(origin.page, head, origin.row + slot - slots.begin) - tokens.data;
    return {reinterpret_cast<const char*>(tokens.data) + index * cache.element_bytes, tokens.channel_stride,
            side.width, params.dtype};
  }

  // Padding may hold anything, so the first real token stands in for it.
  FLASH_EXT_DEVICE Token to_round(Cached what, int slot) const { return token_at(what, max(slot, start)); }

  // A warp takes eight channels, and a lane two of their tokens.
  FLASH_EXT_DEVICE void round_keys(int first_slot) const {
    constexpr Cached kWhat = Cached::kKeys;
    const int lane = threadIdx.x % kWarpSize, row_words = cache.width(kWhat) / kCodesPerWord;
    uint32_t* const block = block_of(first_slot);
    const Token early = to_round(kWhat, first_slot + lane),
                late = to_round(kWhat, first_slot + lane + kWarpSize);
    for (int word = threadIdx.x / kWarpSize; word < row_words; word += kWarps) {
      Vector of_early = early.word(word), of_late = late.word(word);
#pragma unroll
      for (int i = 0; i < kCodesPerWord; ++i) {
        Floats<2> bounds = {-INFINITY, -INFINITY};
        widen_bounds(bounds, of_early[i], of_early[i]), widen_bounds(bounds, of_late[i], of_late[i]);
        const GroupCoding coding = stored_coding(across_lanes<Max>(bounds, kWarpSize), params.dtype);
        of_early[i] = steps_to(of_early[i], coding), of_late[i] = steps_to(of_late[i], coding);
        if (lane == 0)
          store_coding(block + cache.codings_at(kWhat), word * kCodesPerWord + i, coding, params.dtype);
      }
      uint32_t* const codes = block + cache.codes_at(kWhat) + word;
      codes[lane * row_words] = round_to_word(of_early, 0.f);
      codes[(lane + kWarpSize) * row_words] = round_to_word(of_late, 0.f);
    }
  }

  // A few lanes take a token, and read it twice.
  FLASH_EXT_DEVICE void round_values(int first_slot) const {
    constexpr Cached kWhat = Cached::kValues;
    const int index = threadIdx.x / kLanesPerValue, first_word = threadIdx.x % kLanesPerValue;
    const int row_words = cache.width(kWhat) / kCodesPerWord;
    uint32_t* const block = block_of(first_slot);
    const Token token = to_round(kWhat, first_slot + index);
    const auto is_real = [&](int word, int i) { return word * kCodesPerWord + i < token.width; };
    Floats<2> bounds = {-INFINITY, -INFINITY};
    for (int word = first_word; word < row_words; word += kLanesPerValue) {
      const Vector values = token.word(word);
#pragma unroll
      for (int i = 0; i < kCodesPerWord; ++i) {
        if (is_real(word, i)) widen_bounds(bounds, values[i], values[i]);
      }
    }
    const GroupCoding coding = stored_coding(across_lanes<Max>(bounds, kLanesPerValue), params.dtype);
    for (int word = first_word; word < row_words; word += kLanesPerValue) {
      const Vector values = token.word(word);
      block[cache.codes_at(kWhat) + index * row_words + word] = round_to_word(
          make_vector([&](int i) { return is_real(word, i) ? steps_to(values[i], coding) : 0.f; }), 0.f);
    }
    if (first_word == 0) store_coding(block + cache.codings_at(kWhat), index, coding, params.dtype);
  }

  // Brings the old tokens of the first block back into the ring, with their rounded values.
  template <Cached kWhat>
  FLASH_EXT_DEVICE void restore(int first_slot) const {
    const int width = cache.width(kWhat), real_width = params.k_and_v[kWhat == Cached::kValues].width;
    const uint32_t* const block = block_of(slots.begin);
    const uint32_t* const codings = block + cache.codings_at(kWhat);
    for (int item = threadIdx.x; item < (slots.begin - first_slot) * width; item += kThreads) {
      const int token = item / width, channel = item % width,
                group = kWhat == Cached::kKeys ? channel : token;
      const uint32_t word = block[cache.codes_at(kWhat) + item / kCodesPerWord];
      const float code = word >> item % kCodesPerWord * kCodeBits & 15;
      const float value = fmaf(code, load_element(codings, 2 * group, params.dtype),
                               load_element(codings, 2 * group + 1, params.dtype));
      store_element(cache.exact_at(kWhat, row, head, ExactSlots::in_ring(first_slot + token)), channel,
                    params.dtype, channel < real_width ? value : 0.f);
    }
  }

  // Copies new tokens into the row. A warp takes a key or a value.
  template <class TokenOf>
  FLASH_EXT_DEVICE void keep(Range kept, TokenOf token_of) const {
    if (kept.empty()) return;
    for (int task = threadIdx.x / kWarpSize; task < 2 * (kept.end - kept.begin); task += kWarps) {
      const Cached what = task % 2 == 0 ? Cached::kKeys : Cached::kValues;
      const int slot = kept.begin + task / 2;
      const Token from = token_at(what, slot);
      void* const to = cache.exact_at(what, row, head, token_of(slot));
      for (int word = threadIdx.x % kWarpSize; word < cache.width(what) / kCodesPerWord; word += kWarpSize) {
        const Vector values = from.word(word);
#pragma unroll
        for (int i = 0; i < kCodesPerWord; ++i)
          store_parameter(to, word * kCodesPerWord + i, params.dtype, values[i]);
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    append_int4_kernel(const __grid_constant__ AppendParams params, const __grid_constant__ Int4Cache cache) {
  const CacheIndices& indices = params.indices;
  const int sequence = blockIdx.x / params.heads, head = blockIdx.x % params.heads;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (params.wrong_sequences != nullptr && params.wrong_sequences[sequence]) return;
  const bool packed = params.offsets != nullptr;
  const int first_token = packed ? params.offsets[sequence] : 0;
  const int count = packed ? params.offsets[sequence + 1] - first_token : indices.appended;
  const auto [held, wrong] = indices.slots_of(sequence, count);
  if (wrong.exists() || count <= 0) return;
  HeadAppender{params,
               cache,
               sequence,
               head,
               indices.row_of(sequence),
               {packed ? 0 : sequence, first_token},
               {held.end - count, held.end},
               held.begin}
      .run();
}

}  // namespace

Status append_to_int4_cache(const AppendParams& params, const Int4Cache& cache, const DeviceInfo& device,
                            cudaStream_t stream) {
  const int heads = params.batch * params.heads;
  const int most_tokens = params.offsets != nullptr ? params.queries : params.indices.appended;
  if (heads == 0 || most_tokens == 0) return {};
  const int ctas_per_head = clamped(4 * device.sm_count / heads, 1, ceil_div(most_tokens, kBlockTokens));
  return launch<append_int4_kernel>({dim3(heads, ctas_per_head), kThreads}, stream, params, cache);
}

}  // namespace flash_ext::attention
