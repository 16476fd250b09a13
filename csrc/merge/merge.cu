// A team of at most a warp takes each row. It reads the parts two at a time, and each thread has two vectors
// of both in flight. So the usual call, of two parts up to 512 wide, waits for memory once.
#include <algorithm>

#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "merge/merge.h"
#include "merge/weights.cuh"

namespace flash_ext {
namespace {

constexpr int kThreads = 256;
constexpr int kPair = 2;     // parts that are read together
constexpr int kVectors = 2;  // of each, by one thread

// A kernel finds its parts in one of three ways. With a constant count, the loops over parts disappear.
struct TwoParts {
  MergePart at[kPair];
  static constexpr int count = kPair;
};

struct ListedParts {
  MergePart at[kMaxListedParts];
  int count;
};

struct PartTable {
  const MergePart* at;
  int count;
};

template <class Problem, class Parts>
struct Params : Problem {
  Parts parts;
};

// With a higher aim, ptxas would save registers by spilling or by delaying loads.
template <class T>
constexpr int kMinBlocks = kTypeVaries<T> ? 2 : 3;

// A thread's place in its row. A team past the last row repeats that row's lses, but moves no vector and
// writes nothing, so that every lane of a warp reaches the shuffles.
struct Place {
  RowIndex index;
  int width;
  bool writes_lse;

  FLASH_EXT_DEVICE explicit Place(const RowSpace& space) {
    const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
    index = space.locate(min_of(row, space.count - 1));
    width = row < space.count ? space.width : 0;
    writes_lse = row < space.count && threadIdx.x == 0;
  }

  FLASH_EXT_DEVICE float& element_of(const Rows& rows, uint64_t offset = 0) const {
    return *reinterpret_cast<float*>(rows.start(index) + offset);
  }
};

// A span is the run of columns that a team covers with one load of kVectors vectors by each thread.
FLASH_EXT_DEVICE int span_width() { return blockDim.x * kVectors * kVectorSize; }

FLASH_EXT_DEVICE int column_of(int span, int vector) {
  return span + (vector * blockDim.x + threadIdx.x) * kVectorSize;
}

// A thread's vectors of one span, as they lie in memory.
template <class T>
struct LoadedSpan {
  Row<T> row;
  RawVector<T> raw[kVectors];

  FLASH_EXT_DEVICE LoadedSpan(const Row<T>& from, int span) : row(from) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) raw[v] = row.load(column_of(span, v));
  }

  // Zeros for a part that saw no key. A branch here would make the loads wait for the lse.
  FLASH_EXT_DEVICE Vector unpack(int vector, bool ignored = false) const {
    RawVector<T> kept = raw[vector];
#pragma unroll
    for (uint32_t& word : kept.words) word &= ignored ? 0u : ~0u;
    return row.unpack(kept);
  }
};

// After an odd number of parts, the last pair is filled up with one that saw no key.
template <class T, class P>
FLASH_EXT_DEVICE LoadedSpan<T> load_part(const P& p, const Place& place, int part, int span) {
  const Rows& rows = p.parts.at[min_of(part, p.parts.count - 1)].out;
  return {Row<T>(rows, place.index, part < p.parts.count ? place.width : 0), span};
}

template <class P>
FLASH_EXT_DEVICE Floats<kPair> load_lses(const P& p, const Place& place, int first) {
  Floats<kPair> lses;
#pragma unroll
  for (int i = 0; i < kPair; ++i) {
    lses[i] = place.element_of(p.parts.at[min_of(first + i, p.parts.count - 1)].lse);
  }
  return lses;
}

// FlashAttention marks a row without keys by +inf. This is the first use of the loaded lses, so it comes
// after the outputs' loads.
template <class P>
FLASH_EXT_DEVICE Floats<kPair> mark_empty_parts(const P& p, int first, Floats<kPair> lses) {
#pragma unroll
  for (int i = 0; i < kPair; ++i) {
    if (first + i >= p.parts.count || lses[i] == INFINITY) lses[i] = kNoKeys;
  }
  return lses;
}

template <class T, class P>
FLASH_EXT_DEVICE PartWeights merge_span(const P& p, const Place& place, int span) {
  PartWeights weights;
  Vector merged[kVectors] = {};
#pragma unroll 1
  for (int first = 0; first < p.parts.count; first += kPair) {
    const LoadedSpan<T> outs[kPair] = {load_part<T>(p, place, first, span),
                                       load_part<T>(p, place, first + 1, span)};
    const Floats<kPair> lses = mark_empty_parts(p, first, load_lses(p, place, first));
    const float earlier = weights.add(lses), weight_a = weights.weight(lses[0]),
                weight_b = weights.weight(lses[1]);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Vector a = outs[0].unpack(v, lses[0] == kNoKeys), b = outs[1].unpack(v, lses[1] == kNoKeys);
      merged[v] =
          make_vector([&](int i) { return earlier * merged[v][i] + weight_a * a[i] + weight_b * b[i]; });
    }
  }
  const Row<T> out(p.out, place.index, place.width);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) out.store(column_of(span, v), merged[v]);
  return weights;
}

template <class T, class Parts>
__global__ void __launch_bounds__(kThreads, kMinBlocks<T>)
    merge_forward(const __grid_constant__ Params<MergeForward, Parts> p) {
  const Place place(p.space);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  PartWeights weights;
  int span = 0;
  do {  // A row of width 0 has an lse too.
    weights = merge_span<T>(p, place, span);
  } while ((span += span_width()) < p.space.width);
  if (place.writes_lse) place.element_of(p.lse) = weights.merged_lse();
}

// The gradients of a pair's weights: each output's dot product with dout. All of the team get them.
template <class T, class P>
FLASH_EXT_DEVICE Floats<kPair> weight_gradients(const P& p, const Place& place, int first) {
  Floats<kPair> dots = {};
#pragma unroll 1
  for (int span = 0; span < p.space.width; span += span_width()) {
    const LoadedSpan<T> dout(Row<T>(p.dout, place.index, place.width), span);
    const LoadedSpan<T> outs[kPair] = {load_part<T>(p, place, first, span),
                                       load_part<T>(p, place, first + 1, span)};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Vector incoming = dout.unpack(v), a = outs[0].unpack(v), b = outs[1].unpack(v);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        dots[0] += incoming[i] * a[i];
        dots[1] += incoming[i] * b[i];
      }
    }
  }
  return across_lanes<Sum>(dots, blockDim.x);
}

// dout times the weight of each of a pair. weight_gradients has just brought dout into the cache.
template <class T, class P>
FLASH_EXT_DEVICE void store_douts(const P& p, const Place& place, int first, const Floats<kPair>& lses,
                                  const PartWeights& weights) {
#pragma unroll 1
  for (int span = 0; span < p.space.width; span += span_width()) {
    const LoadedSpan<T> dout(Row<T>(p.dout, place.index, place.width), span);
#pragma unroll
    for (int i = 0; i < kPair; ++i) {
      Rows rows = p.douts;
      rows.data += (first + i) * p.douts_stride;
      const Row<T> gradient(rows, place.index, first + i < p.parts.count ? place.width : 0);
      const bool ignored = lses[i] == kNoKeys;
      const float weight = ignored ? 0.0f : weights.weight(lses[i]);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Vector incoming = dout.unpack(v, ignored);
        gradient.store(column_of(span, v), make_vector([&](int j) { return weight * incoming[j]; }));
      }
    }
  }
}

// dlses = weight * (dweight - the weighted mean of all dweights + dlse). So a first sweep over the parts
// finds the weights and that mean, and a second, in reverse, writes the gradients. In between, the last
// pair's dweights stay in registers, and the others lie in dlses, where the thread that wrote them reads them
// back.
template <class T, class Parts>
__global__ void __launch_bounds__(kThreads, kMinBlocks<T>)
    merge_backward(const __grid_constant__ Params<MergeBackward, Parts> p) {
  const Place place(p.space);
  const auto dlse_of = [&](int part) -> float& { return place.element_of(p.dlses, part * p.dlses_stride); };
  const int last_pair = (p.parts.count - 1) / kPair * kPair;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const float dlse = p.dlse.data != nullptr ? place.element_of(p.dlse) : 0.0f;
  PartWeights weights;
  Floats<kPair> lses, dweights;
  float mean = 0.0f;
#pragma unroll 1
  for (int first = 0; first <= last_pair; first += kPair) {
    lses = load_lses(p, place, first);
    dweights = weight_gradients<T>(p, place, first);
    lses = mark_empty_parts(p, first, lses);
    mean *= weights.add(lses);
#pragma unroll
    for (int i = 0; i < kPair; ++i) {
      if (lses[i] != kNoKeys) mean += weights.weight(lses[i]) * dweights[i];
      if (place.writes_lse && first != last_pair) dlse_of(first + i) = dweights[i];
    }
  }

#pragma unroll 1
  for (int first = last_pair; first >= 0; first -= kPair) {
    if (first != last_pair) {
      lses = mark_empty_parts(p, first, load_lses(p, place, first));
      if (place.writes_lse) dweights = {dlse_of(first), dlse_of(first + 1)};
    }
    store_douts<T>(p, place, first, lses, weights);
#pragma unroll
    for (int i = 0; i < kPair; ++i) {
      if (!place.writes_lse || first + i >= p.parts.count) continue;
      dlse_of(first + i) = lses[i] == kNoKeys ? 0.0f : weights.weight(lses[i]) * (dweights[i] - mean + dlse);
    }
  }
}

// Unlike a copy from the host, a kernel carries its arguments with it into a CUDA graph.
__global__ void fill_table(MergePart* table, const __grid_constant__ ListedParts listed) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  table[threadIdx.x] = listed.at[threadIdx.x];
}

ListedParts list_parts(const std::vector<MergePart>& parts, size_t first) {
  ListedParts listed;
  listed.count = static_cast<int>(std::min(kMaxListedParts, parts.size() - first));
  std::copy_n(parts.begin() + first, listed.count, listed.at);
  return listed;
}

template <class T, class Problem, class Parts>
Status launch_pass(const Problem& problem, const Parts& parts, cudaStream_t stream) {
  const Params<Problem, Parts> p = {problem, parts};
  const int lanes = clamped(ceil_div(p.space.width, kVectors * kVectorSize), 1, kWarpSize);
  const dim3 block = team_block(lanes, kThreads);
  const LaunchShape shape = {ceil_div(p.space.count, block.y), block};
  if constexpr (std::is_same_v<Problem, MergeForward>) {
    return launch<merge_forward<T, Parts>>(shape, stream, p);
  } else {
    return launch<merge_backward<T, Parts>>(shape, stream, p);
  }
}

// `others` are the problem's operands of the outputs' width.
template <class Problem, class... Others>
Status run_pass(const Problem& problem, const std::vector<MergePart>& parts, cudaStream_t stream,
                const Others&... others) {
  const auto is_misaligned = [](const MergePart& part) { return !part.out.aligned; };
  const auto misaligned = std::find_if(parts.begin(), parts.end(), is_misaligned);
  const Rows& least_aligned = (misaligned != parts.end() ? *misaligned : parts[0]).out;
  const auto launch_with = [&](const auto& found) {
    const auto run = [&](auto type) { return launch_pass<decltype(type)>(problem, found, stream); };
    return with_row_type(run, least_aligned, others...);
  };
  if (parts.size() == kPair) return launch_with(TwoParts{{parts[0], parts[1]}});
  if (parts.size() <= kMaxListedParts) return launch_with(list_parts(parts, 0));

  for (size_t first = 0; first < parts.size(); first += kMaxListedParts) {
    const ListedParts listed = list_parts(parts, first);
    FLASH_EXT_RETURN_IF_ERROR(
        launch<fill_table>({1, dim3(listed.count)}, stream, problem.table + first, listed));
  }
  return launch_pass<Unaligned>(problem, PartTable{problem.table, static_cast<int>(parts.size())}, stream);
}

}  // namespace

Status run_merge(const MergeForward& problem, const std::vector<MergePart>& parts, cudaStream_t stream) {
  return run_pass(problem, parts, stream, problem.out);
}

Status run_merge(const MergeBackward& problem, const std::vector<MergePart>& parts, cudaStream_t stream) {
  return run_pass(problem, parts, stream, problem.dout, problem.douts);
}

}  // namespace flash_ext
