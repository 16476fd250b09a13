// The weight is the wide operand of mma.sync, so that a product wastes at most seven tokens. Codes and x pass
// through a ring of stages in shared memory, and codes become 16-bit values in registers.
//
// A product may take its columns in any order that both operands share. So a lane takes adjacent columns:
// whole words of codes, which have one scale, and for each word a chunk of 16 bytes of x.
#pragma once

#include "common/launch.cuh"
#include "int4/linear/mma/arch.cuh"
#include "int4/linear/overflow.cuh"

namespace flash_ext::linear::mma {

struct Params {
  Problem problem;
  Plan plan;
  Groups groups;
  int steps_per_split;
  float* parts;
};

// Hides where a value came from, so that the compiler neither computes it again nor uses it earlier.
FLASH_EXT_DEVICE uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The part of a plan that is compiled in, and the layout of a stage: x and then the codes, each in rows of
// chunks that are swizzled against bank conflicts.
template <int kTiles, int kColumns, int kSquads>
struct Block {
  static constexpr int kTokenTiles = kTiles, kStepColumns = kColumns, kThreads = kSquads * kSquadThreads;
  static constexpr Plan kPlan = {kTiles, kColumns, kSquads, 0, 0};
  static constexpr int kRows = kPlan.rows(), kTokens = kPlan.tokens(), kSumsLine = kPlan.sums_line();
  static constexpr int kTableBytes = kPlan.table_bytes(), kStageBytes = kPlan.stage_bytes();
  static constexpr int kXChunks = kColumns / kVectorSize, kCodeChunks = kXChunks / 4;  // of a row
  static constexpr int kLaneWords = kXChunks / (kSquadWarps * 4);                      // of a row

  static FLASH_EXT_DEVICE uint32_t x_offset(uint32_t token, uint32_t chunk) {
    const uint32_t swizzle = (token & 1) | (kLaneWords == 4 ? chunk >> 2 & 2 : 0);
    return (token * kXChunks + (chunk ^ swizzle)) * kChunkBytes;
  }

  static FLASH_EXT_DEVICE uint32_t code_offset(uint32_t row, uint32_t word) {
    const uint32_t chunk = word / 4 ^ (row * kLaneWords & 7);
    return (kTokens * kXChunks + row * kCodeChunks + chunk) * kChunkBytes + word % 4 * 4;
  }
};

// A thread's place. In a product, `line` is its row of the weight and its token, each modulo 8.
struct Place {
  uint32_t squad = threadIdx.x / kSquadThreads, in_squad = threadIdx.x % kSquadThreads;
  uint32_t warp = in_squad / 32, lane = threadIdx.x % 32, line = lane / 4, in_quad = lane % 4;
  int first_row, first_token;  // of its squad, and of its CTA

  FLASH_EXT_DEVICE Place(int rows, int tokens)
      : first_row(blockIdx.x * rows + squad * kSquadRows), first_token(blockIdx.y * tokens) {}
};

// Loads one step after another. What lies past the end of a row, of the weight or of x becomes zeros.
template <class B>
class StageLoader {
 public:
  FLASH_EXT_DEVICE StageLoader(const Problem& problem, const Place& at, int first_step, const char* ring)
      : row_words_(problem.sizes.width / kVectorSize) {
    const int row = at.in_squad / B::kCodeChunks, word = at.in_squad % B::kCodeChunks * 4;
    const int token = threadIdx.x / B::kXChunks, chunk = threadIdx.x % B::kXChunks;
    const int skipped = first_step * B::kXChunks;
    rows_left_ = kept(problem.sizes.outputs - at.first_row - row);
    tokens_left_ = kept(problem.sizes.tokens - at.first_token - token);
    words_left_ = row_words_ - skipped - word;
    chunks_left_ = row_words_ - skipped - chunk;
    codes_ = problem.weight.packed + int64_t{at.first_row + row} * row_words_ + skipped + word;
    x_ =
        static_cast<const uint4*>(problem.x) + int64_t{at.first_token + token} * row_words_ + skipped + chunk;
    const auto ring_address = static_cast<uint32_t>(__cvta_generic_to_shared(ring));
    codes_to_ = kept(ring_address + B::code_offset(at.squad * kSquadRows + row, word));
    x_to_ = kept(ring_address + B::x_offset(token, chunk));
  }

  FLASH_EXT_DEVICE void prefetch_next_codes() const {
#pragma unroll
    for (int row = 0; row < kSquadRows; row += kRowsApart) {
      if (row < rows_left_ && words_left_ > 0) prefetch_to_l2(codes_ + int64_t{row} * row_words_);
    }
  }

  FLASH_EXT_DEVICE void start_next(int stage_offset) {
    Copy codes[kSquadRows / kRowsApart];
#pragma unroll
    for (int row = 0; row < kSquadRows; row += kRowsApart) {
      codes[row / kRowsApart].start(codes_to_ + stage_offset + row * B::kCodeChunks * kChunkBytes,
                                    codes_ + int64_t{row} * row_words_, row < rows_left_ && words_left_ > 0);
    }
#pragma unroll
    for (int token = 0; token < B::kTokens; token += kTokensApart) {
      if (token + kTokensApart > B::kTokens && token + threadIdx.x / B::kXChunks >= B::kTokens) break;
      Copy x;
      x.start(x_to_ + stage_offset + token * B::kXChunks * kChunkBytes, x_ + int64_t{token} * row_words_,
              token < tokens_left_ && chunks_left_ > 0);
      x.finish();
    }
#pragma unroll
    for (const Copy& copy : codes) copy.finish();
    codes_ += B::kXChunks, words_left_ -= B::kXChunks;
    x_ += B::kXChunks, chunks_left_ -= B::kXChunks;
  }

 private:
  // A thread's rows share a swizzle, and so do its tokens.
  static constexpr int kRowsApart = kSquadThreads / B::kCodeChunks, kTokensApart = B::kThreads / B::kXChunks;

  const int row_words_;  // as many as a row of x has chunks
  int rows_left_, tokens_left_, words_left_, chunks_left_;
  const uint32_t* codes_;
  const uint4* x_;
  uint32_t codes_to_, x_to_;
};

// Brings codes 2 * pair and 2 * pair + 1 of a word to the bottom of its halves.
FLASH_EXT_DEVICE uint32_t neighbours(uint32_t word, int pair) {
  return __byte_perm(word, word >> kCodeBits, 0x4400 + 0x1111 * pair);
}

constexpr int kLaneRows = kSquadRows / 8, kRowTiles = kSquadRows / 16;

template <class B>
using Sums = float[kRowTiles][B::kTokenTiles][4];

// decode(codes, row) gives two weights of one of this lane's rows. with_x(tile, x0, x1) sees each operand of
// x.
template <DType kType, class B, class Decode, class WithX>
FLASH_EXT_DEVICE void multiply_stage(Sums<B>& sums, const char* stage, const Place& at, Decode decode,
                                     WithX with_x) {
  struct alignas(4 * B::kLaneWords) Words {
    uint32_t at[B::kLaneWords];
  };
  const int first_word = (at.warp * 4 + at.in_quad) * B::kLaneWords;
  const char* first_codes = stage + B::code_offset(at.squad * kSquadRows + at.line, first_word);
  Words words[kLaneRows];
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row)
    words[row] = *reinterpret_cast<const Words*>(first_codes + 8 * row * B::kCodeChunks * kChunkBytes);

#pragma unroll
  for (int word = 0; word < B::kLaneWords; ++word) {
    const char* first_x = stage + B::x_offset(at.line, first_word + word);
    uint4 x[B::kTokenTiles];
#pragma unroll
    for (int tile = 0; tile < B::kTokenTiles; ++tile)
      x[tile] = *reinterpret_cast<const uint4*>(first_x + tile * kTileTokens * B::kXChunks * kChunkBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = 2 * row_tile + i % 2;
          weights[i] = decode(neighbours(words[row].at[word], 2 * half + i / 2), row);
        }
#pragma unroll
        for (int tile = 0; tile < B::kTokenTiles; ++tile) {
          const uint32_t x0 = half == 0 ? x[tile].x : x[tile].z, x1 = half == 0 ? x[tile].y : x[tile].w;
          multiply_add<kType>(sums[row_tile][tile], weights, x0, x1);
          if (row_tile == 0) with_x(tile, x0, x1);
        }
      }
    }
  }
}

template <DType kType, class B>
FLASH_EXT_DEVICE void multiply_values(Sums<B>& sums, const char* stage, const Place& at,
                                      const PairCoding (&codings)[kLaneRows]) {
  const auto decode = [&](uint32_t codes, int row) { return decode_pair<kType>(codes, codings[row]); };
  multiply_stage<kType, B>(sums, stage, at, decode, [](int, uint32_t, uint32_t) {});
}

// Where a warp's columns lie in one group, few tokens have fewer sums to scale than there are codes. The
// offset then needs the sum of x, and so does taking the codes' base out again. fp16's base would cost too
// many bits.
template <DType kType, class B>
constexpr bool kMayScaleSums = kType == DType::kBFloat16 && B::kTokenTiles <= 2;

template <DType kType, class B>
FLASH_EXT_DEVICE void multiply_codes(Sums<B>& sums, const char* stage, const Place& at,
                                     const PairCoding (&codings)[kLaneRows]) {
  const uint32_t one = pack_pair<kType>(1.0f, 1.0f), ones[4] = {one, one, one, one};
  Sums<B> of_codes = {};
  float of_x[B::kTokenTiles][4] = {};
  multiply_stage<kType, B>(
      of_codes, stage, at, [](uint32_t codes, int) { return raised_codes<kType>(codes); },
      [&](int tile, uint32_t x0, uint32_t x1) { multiply_add<kType>(of_x[tile], ones, x0, x1); });
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const float scale = unpack_pair<kType>(codings[row].scale).y,
                base = unpack_pair<kType>(kCodeBase<kType>).y;
    const float offset = fmaf(-base, scale, unpack_pair<kType>(codings[row].offset).y);
#pragma unroll
    for (int tile = 0; tile < B::kTokenTiles; ++tile) {
#pragma unroll
      for (int i = row % 2 * 2; i < row % 2 * 2 + 2; ++i) {
        float& sum = sums[row / 2][tile][i];
        sum = fmaf(offset, of_x[tile][i % 2], fmaf(scale, of_codes[row / 2][tile][i], sum));
      }
    }
  }
}

// Adds the sums of a squad's warps in a fixed order. A lane then has one row, and a warp every fourth token.
template <DType kType, class B>
FLASH_EXT_DEVICE void store_sums(const Sums<B>& sums, float bias, const Params& p, const Place& at,
                                 char* buffer) {
  const auto line_of = [&](int warp, int token) {
    return reinterpret_cast<float*>(buffer) + (warp * B::kTokens + token) * B::kSumsLine +
           at.squad * kSquadRows;
  };
#pragma unroll
  for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
#pragma unroll
    for (int tile = 0; tile < B::kTokenTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = tile * kTileTokens + 2 * at.in_quad + i % 2;
        line_of(at.warp, token)[16 * row_tile + 8 * (i / 2) + at.line] = sums[row_tile][tile][i];
      }
    }
  }
  __syncthreads();

  const Sizes& sizes = p.problem.sizes;
  const int row = at.first_row + at.lane, tokens = min(sizes.tokens - at.first_token, B::kTokens);
  if (row >= sizes.outputs) return;
  OverflowWatch watch;
#pragma unroll 4
  for (int token = at.warp; token < tokens; token += kSquadWarps) {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kSquadWarps; ++warp) sum += line_of(warp, token)[at.lane];
    const int64_t index = (int64_t{blockIdx.z} * sizes.tokens + at.first_token + token) * sizes.outputs + row;
    if (p.plan.splits == 1) {
      store_element(p.problem.out, index, kType, sum + bias);
      watch.see(sum);
    } else {
      p.parts[index] = sum + bias;
    }
  }
  if (!watch.saw_any()) return;
#pragma unroll 1
  for (int token = at.warp; token < tokens; token += kSquadWarps)
    redo_unless_finite<kType>(p.problem, p.groups, at.first_token + token, row);
}

template <DType kType, class B>
FLASH_EXT_DEVICE void multiply_block(const Params& p) {
  extern __shared__ __align__(128) char smem[];
  char* ring = smem + B::kTableBytes;
  const int ring_bytes = p.plan.stages * B::kStageBytes, ahead = p.plan.stages - 1;
  const int first_step = blockIdx.z * p.steps_per_split;
  const int end_step = min(first_step + p.steps_per_split, ceil_div(p.problem.sizes.width, B::kStepColumns));
  const Place at(B::kRows, B::kTokens);
  StageLoader<B> loader(p.problem, at, first_step, ring);
  ScaleLoader<kType, kSquadRows, kSquadThreads> scales(p.problem, p.groups, at.first_row);
  // A squad has two windows, so that one is filled while a slower warp still reads the other.
  auto* const windows = reinterpret_cast<ScaleWindow<kSquadRows>*>(smem) + 2 * at.squad;
  const auto window_of = [&](int step) { return p.groups.window_of(step * B::kStepColumns); };
  const auto start_loading = [&](int step, int stage_offset) {
    if (step < end_step) loader.start_next(stage_offset);
    close_batch_of_copies();
  };

  loader.prefetch_next_codes();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  // The small loads go first, or they would queue behind all the stages.
  const int row = at.first_row + at.lane;
  const bool adds_bias = p.problem.bias != nullptr && blockIdx.z == 0 && row < p.problem.sizes.outputs;
  uint32_t bias;
  load_if(adds_bias, bias, static_cast<const uint16_t*>(p.problem.bias) + row);
  scales.load(window_of(first_step));
#pragma unroll 1
  for (int i = 0; i < ahead; ++i) start_loading(first_step + i, i * B::kStageBytes);

  Sums<B> sums = {};
  int window = -1, stage_offset = 0, free_offset = ahead * B::kStageBytes;
#pragma unroll 1
  for (int step = first_step; step < end_step; ++step) {
    if (window_of(step) != window) {
      window = window_of(step);
      scales.publish(windows[window & 1]);
      scales.load(window + 1);
    }
    wait_for_copies(ahead - 1);
    __syncthreads();  // This step has arrived for all, and all have left the stage of the one before.
    start_loading(step + ahead, free_offset);

    const int column = step * B::kStepColumns + (at.warp * 4 + at.in_quad) * B::kLaneWords * kVectorSize;
    PairCoding codings[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      codings[i] = coding_of(windows[window & 1].entries[p.groups.in_window(column)][at.line + 8 * i]);
    if (kMayScaleSums<kType, B> && p.groups.of(B::kStepColumns / kSquadWarps) <= 1) {
      multiply_codes<kType, B>(sums, ring + stage_offset, at, codings);
    } else {
      multiply_values<kType, B>(sums, ring + stage_offset, at, codings);
    }
    free_offset = stage_offset;
    stage_offset = stage_offset + B::kStageBytes == ring_bytes ? 0 : stage_offset + B::kStageBytes;
  }
  __syncthreads();
  store_sums<kType, B>(sums, widen(kept(bias), kType), p, at, ring);
}

template <DType kType, class B>
__global__ void __launch_bounds__(B::kThreads, 1) multiply(const __grid_constant__ Params p) {
  if constexpr (kHasProduct<kType>) {
    multiply_block<kType, B>(p);
  } else {
    __trap();
  }
}

template <DType kType, class B>
Status launch_multiply(const Problem& problem, const Plan& plan, float* parts, cudaStream_t stream) {
  const auto& [tokens, outputs, width] = problem.sizes;
  const int steps_per_split = ceil_div(ceil_div(width, B::kStepColumns), plan.splits);
  const Params params = {problem, plan, Groups(problem), steps_per_split, parts};
  const dim3 grid(ceil_div(outputs, plan.rows()), ceil_div(tokens, plan.tokens()), plan.splits);
  const LaunchShape shape = {grid, B::kThreads, plan.smem_bytes()};
  return launch<multiply<kType, B>>(shape, stream, params);
}

}  // namespace flash_ext::linear::mma
