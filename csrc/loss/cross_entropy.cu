// A block takes one row. It reads the row for its softmax, and then overwrites it with the gradient.
//
// The second pass should not read memory again, but a large vocabulary exceeds shared memory. So that keeps
// the row's start, and the second pass begins at the end, which is still in L2. A thread takes the same
// vectors in both passes.
#include <cfloat>

#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "loss/loss.h"

namespace flash_ext {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMinThreads = 2 * kWarpSize;  // The kernel relies on the barrier that a lone warp's sums lack.
constexpr int kVectorsPerThread = 16;     // So several short rows share an SM, and cover each other's waits.
constexpr int kMaxKeptBytes = 192 << 10;  // The rest stays L1, which loads in flight need.
constexpr int kStaticBytes = 1 << 10;     // for the reductions

// The vectors that a thread loads before it waits for the first.
template <class T>
constexpr int kBatch = 64 / sizeof(RawVector<T>);

template <class T>
struct alignas(kChunkBytes) Kept {
  RawVector<T> raw;
};

// A logit is its score times `factor`. Scores save a multiplication for each element.
struct Params : CrossEntropy {
  float factor, base2_factor, cap_factor;
  int kept_vectors;
};

template <bool kCapped>
FLASH_EXT_DEVICE float score_of(float product, const Params& p) {
  return kCapped ? tanhf(product * p.cap_factor) : product;
}

// Of some of a row's scores.
struct Summary {
  float max = -FLT_MAX;  // finite, so that a score of -inf less this is not NaN
  float weights = 0.0f;  // the sum of the exponentials, relative to `max`
  float scores = 0.0f;

  FLASH_EXT_DEVICE void raise_max(float new_max, const Params& p) {
    weights *= fast_exp2((max - new_max) * p.base2_factor);
    max = new_max;
  }

  // Takes the first `count`.
  FLASH_EXT_DEVICE void add(const Vector& vector, int count, const Params& p) {
    float new_max = max;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (i < count) new_max = fmaxf(new_max, vector[i]);
    }
    raise_max(new_max, p);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (i < count) weights += fast_exp2((vector[i] - max) * p.base2_factor), scores += vector[i];
    }
  }

  FLASH_EXT_DEVICE void join_across_block(const Params& p) {
    TeamReducer reducer;
    raise_max(reducer.reduce<Max>(Floats<1>{max})[0], p);
    const Floats<2> sums = reducer.reduce<Sum>(Floats<2>{weights, scores});
    weights = sums[0], scores = sums[1];
  }

  FLASH_EXT_DEVICE float loss(float target_score, const Params& p) const {
    float gap = max - target_score;
    // Only if asked for, since the scores' sum is -inf when a bias rules words out.
    if (p.label_smoothing > 0.0f) {
      gap = (1.0f - p.label_smoothing) * gap + p.label_smoothing * (max - scores / p.words);
    }
    return logf(weights) + gap * p.factor;
  }
};

template <class T, bool kCapped>
FLASH_EXT_DEVICE Vector scores_of(const Row<T>& row, const RawVector<T>& raw, const Params& p) {
  const Vector products = row.unpack(raw);
  return make_vector([&](int i) { return score_of<kCapped>(products[i], p); });
}

template <class T, bool kCapped>
FLASH_EXT_DEVICE Summary summarize(const Row<T>& row, Kept<T>* kept, const Params& p) {
  const int threads = blockDim.x;
  Summary summary;
  for (int first = threadIdx.x; first * kVectorSize < p.words; first += kBatch<T> * threads) {
    RawVector<T> raws[kBatch<T>];
#pragma unroll
    for (int j = 0; j < kBatch<T>; ++j) raws[j] = row.load((first + j * threads) * kVectorSize);
#pragma unroll
    for (int j = 0; j < kBatch<T>; ++j) {
      const int vector = first + j * threads, words_left = p.words - vector * kVectorSize;
      if (vector < p.kept_vectors) kept[vector] = Kept<T>{raws[j]};
      const Vector scores = scores_of<T, kCapped>(row, raws[j], p);
      if (words_left >= kVectorSize) {
        summary.add(scores, kVectorSize, p);  // A constant count compiles to no tests.
      } else if (words_left > 0) {
        summary.add(scores, words_left, p);
      }
    }
  }
  summary.join_across_block(p);
  return summary;
}

template <class T, bool kCapped>
FLASH_EXT_DEVICE void write_gradient(const Row<T>& row, const Kept<T>* kept, const Summary& summary,
                                     int target, float gain, const Params& p) {
  const float per_weight = gain / summary.weights;
  const float at_every_word = gain * p.label_smoothing / p.words,
              at_target = gain * (1.0f - p.label_smoothing);
  const int threads = blockDim.x, step = kBatch<T> * threads, last_vector = (p.words - 1) / kVectorSize;
  for (int first = last_vector / step * step + static_cast<int>(threadIdx.x); first >= 0; first -= step) {
    Kept<T> batch[kBatch<T>];
#pragma unroll
    for (int j = 0; j < kBatch<T>; ++j) {
      const int vector = first + j * threads;
      if (vector < p.kept_vectors) {
        batch[j] = kept[vector];
      } else {
        batch[j].raw = row.load(vector * kVectorSize);
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch<T>; ++j) {
      const int column = (first + j * threads) * kVectorSize;
      if (!row.holds(column)) break;
      const Vector scores = scores_of<T, kCapped>(row, batch[j].raw, p);
      Vector gradient = make_vector([&](int i) {
        return fast_exp2((scores[i] - summary.max) * p.base2_factor) * per_weight - at_every_word;
      });
      if (column == target / kVectorSize * kVectorSize) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) gradient[i] -= column + i == target ? at_target : 0.0f;
      }
      if constexpr (kCapped) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) gradient[i] *= 1.0f - scores[i] * scores[i];
      }
      if (column + kVectorSize > p.words) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) gradient[i] = column + i < p.words ? gradient[i] : 0.0f;
      }
      row.store(column, gradient);
    }
  }
}

// An ignored token's loss and gradient are 0, and those of a wrong target NaN.
template <class T>
FLASH_EXT_DEVICE void leave_out(const Row<T>& row, int64_t target, const Params& p) {
  const bool is_wrong = target != p.ignore_index;
  const float filler = is_wrong ? NAN : 0.0f;
  if (threadIdx.x == 0) {
    p.losses[blockIdx.x] = filler;
    if (is_wrong) {
      const int token = p.first_token + static_cast<int>(blockIdx.x);
      const int value = static_cast<int>(clamped<int64_t>(target, INT32_MIN, INT32_MAX));
      p.reporter.report({attention::IndexKind::kTarget, p.reporter.caller, token, value, p.words - 1});
    }
  }
  if (p.gains == nullptr) return;
  for (int column = threadIdx.x * kVectorSize; column < p.words; column += blockDim.x * kVectorSize) {
    row.store(column, make_vector([&](int) { return filler; }));
  }
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads) cross_entropy(const __grid_constant__ Params p) {
  extern __shared__ uint4 kept_bytes[];
  Kept<T>* kept = reinterpret_cast<Kept<T>*>(kept_bytes);
  const RowIndex index = flat_index(blockIdx.x);
  const Row<T> row(p.logits, index, p.words);
  wait_for_earlier_kernels();

  const int64_t target = p.targets[blockIdx.x];
  if (target == p.ignore_index || target < 0 || target >= p.words) return leave_out(row, target, p);
  // The barriers in `summarize` come between this read and the gradient that overwrites it.
  const float target_product = load_element(p.logits.start(index), target, kDTypeOf<T>);
  const float gain = p.gains != nullptr ? p.gains[blockIdx.x] : 0.0f;
  const Summary summary = summarize<T, kCapped>(row, kept, p);
  if (threadIdx.x == 0) p.losses[blockIdx.x] = summary.loss(score_of<kCapped>(target_product, p), p);
  if (p.gains != nullptr) write_gradient<T, kCapped>(row, kept, summary, static_cast<int>(target), gain, p);
}

template <class T>
Status run_with_type(const CrossEntropy& problem, const DeviceInfo& device, cudaStream_t stream) {
  constexpr float kLog2E = 1.44269504f;
  constexpr int kVectorBytes = sizeof(Kept<T>);
  const int vectors = ceil_div(problem.words, kVectorSize);
  const int threads =
      clamped(round_up(ceil_div(vectors, kVectorsPerThread), kWarpSize), kMinThreads, kMaxThreads);
  const int room = min_of(device.smem_per_block - kStaticBytes, kMaxKeptBytes) / kVectorBytes;
  const int kept_vectors = problem.gains != nullptr ? min_of(vectors, room) : 0;

  const bool capped = problem.softcap > 0.0f;
  const float factor = capped ? problem.softcap : problem.scale;
  const Params params{problem, factor, factor * kLog2E, capped ? problem.scale / problem.softcap : 0.0f,
                      kept_vectors};
  const LaunchShape shape{problem.tokens, static_cast<unsigned>(threads), kept_vectors * kVectorBytes};
  return capped ? launch<cross_entropy<T, true>>(shape, stream, params)
                : launch<cross_entropy<T, false>>(shape, stream, params);
}

}  // namespace

Status run_cross_entropy(const CrossEntropy& problem, const DeviceInfo& device, cudaStream_t stream) {
  if (problem.logits.dtype == DType::kBFloat16) return run_with_type<__nv_bfloat16>(problem, device, stream);
  if (problem.logits.dtype == DType::kFloat16) return run_with_type<__half>(problem, device, stream);
  return run_with_type<float>(problem, device, stream);
}

}  // namespace flash_ext
