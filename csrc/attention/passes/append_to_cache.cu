// Checks the indices of a batch, and appends the tokens of the sequences whose indices are sound.
//
// A CTA takes a few sequences. Where those have many tokens, several CTAs take them, and each checks for
// itself: a kernel for the checks alone would add its latency to every step of decoding. Packed
// tokens are shared out by token and not by sequence, so they do have such a kernel.
#include "attention/passes/cache_passes.h"
#include "attention/passes/packed_offsets.cuh"
#include "attention/passes/page_checks.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;
constexpr int kCtasPerSm = 2;
constexpr int kChannelsPerLane = kWidestSlice / kWarpSize;

// A slice's loads all come before its first store, so that they wait together.
FLASH_EXT_DEVICE void copy_head(const Appended& side, Place from, Place to, int head) {
#pragma unroll 1
  for (int first = 0; first < side.width; first += kWidestSlice) {
    const auto for_each_channel = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kChannelsPerLane; ++i) {
        const int channel = first + i * kWarpSize + threadIdx.x % kWarpSize;
        if (channel < side.width) visit(i, channel);
      }
    };
    uint16_t values[kChannelsPerLane];
    for_each_channel([&](int i, int channel) { values[i] = side.tokens(from, head, channel); });
    for_each_channel([&](int i, int channel) { side.rows(to, head, channel) = values[i]; });
  }
}

// Of an INT4 cache: no two sequences append to one row. By the whole CTA, and it ends with a barrier.
template <class Batch>
FLASH_EXT_DEVICE void check_rows(const Batch& batch, Range sequences, bool* wrong) {
  const CacheIndices& indices = batch.params.indices;
  const auto appends = [&](int sequence) { return indices.new_tokens(batch.queries(sequence)) > 0; };
  for (int other = threadIdx.x; other < batch.params.batch; other += kThreads) {
    for (int own = sequences.begin; own < sequences.end; ++own) {
      if (own == other || indices.rows[own] != indices.rows[other] || !appends(own) || !appends(other))
        continue;
      wrong[own - sequences.begin] = true;
      indices.reporter.report({IndexKind::kSharedRow, {}, own, other, 0});
    }
  }
  __syncthreads();
}

// By the whole CTA. `wrong` has an entry for each of its sequences.
template <class Batch>
FLASH_EXT_DEVICE void check_indices(const Batch& batch, Range sequences, bool* wrong) {
  const CacheIndices& indices = batch.params.indices;
  const int own = sequences.begin + threadIdx.x;
  if (own < sequences.end) {
    const WrongIndex found = indices.slots_of(own, batch.queries(own)).wrong;
    if (found.exists() && !batch.has_wrong_offset(own)) indices.reporter.report(found);
    wrong[threadIdx.x] = found.exists() || batch.has_wrong_offset(own);
  }
  __syncthreads();  // Everyone waits for the first verdicts, which the pages can only make worse.
  if (indices.rows != nullptr) check_rows(batch, sequences, wrong);
  if (indices.pages.table != nullptr)
    check_pages<kThreads>(batch, sequences, [&](int sequence) { wrong[sequence - sequences.begin] = true; });
  if (blockIdx.y == 0 && own < sequences.end) batch.params.wrong_sequences[own] = wrong[threadIdx.x];
}

// A warp's task is one head of one token: its key or its value.
struct Task {
  const Appended& side;
  Place from;
  int head;

  static FLASH_EXT_DEVICE Task at(const AppendParams& params, int first_sequence, unsigned index) {
    const int token = index / 2 / params.heads, tokens = params.indices.appended;
    return {params.k_and_v[index % 2],
            {first_sequence + token / tokens, token % tokens},
            static_cast<int>(index / 2 % params.heads)};
  }
};

// The checks and the copy make a chain of loads, each of which would else wait for memory in turn.
FLASH_EXT_DEVICE void prefetch(const AppendParams& params, const Task& task, int first_sequence) {
  constexpr int kLineBytes = 128;
  const CacheIndices& indices = params.indices;
  const int channel = threadIdx.x % kWarpSize * kLineBytes / 2,
            column = threadIdx.x * kLineBytes / sizeof(int);
  if (channel < task.side.width) prefetch_to_l2(&task.side.tokens(task.from, task.head, channel));
  if (indices.pages.table != nullptr && column < indices.pages.columns)
    prefetch_to_l2(indices.pages.row_of(first_sequence) + column);
  if (threadIdx.x == 0) prefetch_to_l2(indices.lengths + first_sequence);
}

__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    append_kernel(const __grid_constant__ AppendParams params, int sequences_per_cta) {
  __shared__ bool wrong[kThreads];
  const CacheIndices& indices = params.indices;
  const int first = blockIdx.x * sequences_per_cta, count = min(sequences_per_cta, params.batch - first);
  const unsigned tasks = count * indices.appended * params.heads * 2u;
  const unsigned first_task = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  if (tasks > 0) prefetch(params, Task::at(params, first, min(first_task, tasks - 1)), first);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  check_indices(EvenBatch{params}, {first, first + count}, wrong);

  for (unsigned index = first_task; index < tasks; index += gridDim.y * kWarps) {
    const auto& [side, from, head] = Task::at(params, first, index);
    const int length = indices.lengths[from.page];
    if (wrong[from.page - first] || length < 0) continue;  // A negative one that is not wrong is padding.
    copy_head(side, from, indices.pages.place_of(from.page, length + from.row), head);
  }
}

__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    check_even_kernel(const __grid_constant__ AppendParams params, int sequences_per_cta) {
  __shared__ bool wrong[kThreads];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int first = blockIdx.x * sequences_per_cta;
  check_indices(EvenBatch{params}, {first, min(first + sequences_per_cta, params.batch)}, wrong);
}

__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    check_packed_kernel(const __grid_constant__ AppendParams params, int sequences_per_cta) {
  __shared__ bool wrong[kThreads];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  // Every CTA needs all of `tokens_of`, and writes the same values there.
  PackedOffsets offsets{params.offsets, params.batch, params.queries};
  bool met_wrong = false;
  for (int first = -1; first <= params.batch; first += kThreads) {
    const int sequence = first + threadIdx.x;
    const auto [tokens, is_wrong] = offsets.find(sequence);
    if (sequence >= 0 && sequence < params.batch)
      params.tokens_of[sequence] = {tokens.begin, is_wrong ? -1 : tokens.end};
    met_wrong |= is_wrong;
  }
  met_wrong = __syncthreads_or(met_wrong);  // Everyone waits for that table.
  if (met_wrong && blockIdx.x == 0 && threadIdx.x == 0)
    offsets.report_first_wrong(IndexKind::kQueryOffset, params.indices.reporter);
  const int first = blockIdx.x * sequences_per_cta;
  check_indices(PackedBatch{params}, {first, min(first + sequences_per_cta, params.batch)}, wrong);
}

// A warp looks up a token's slot once, for every `gridDim.y`-th of its keys' and values' heads.
__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    append_packed_kernel(const __grid_constant__ AppendParams params) {
  const int token = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int sequence = PackedBatch{params}.sequence_of_token(token);
  const Range tokens = params.tokens_of[sequence];
  if (!tokens.holds({token, token + 1}) || params.wrong_sequences[sequence]) return;
  const Place to =
      params.indices.pages.place_of(sequence, params.indices.lengths[sequence] + token - tokens.begin);
  for (int index = blockIdx.y; index < 2 * params.heads; index += gridDim.y)
    copy_head(params.k_and_v[index % 2], {0, token}, to, index / 2);
}

int resident_ctas(const DeviceInfo& device) { return kCtasPerSm * device.sm_count; }

int sequences_per_cta_for(const AppendParams& params, const DeviceInfo& device) {
  return min_of(ceil_div(params.batch, resident_ctas(device)), kThreads);
}

Status append_packed(const AppendParams& params, const DeviceInfo& device, cudaStream_t stream) {
  FLASH_EXT_RETURN_IF_ERROR(check_append(params, device, stream));
  if (params.queries == 0 || params.heads == 0) return {};
  const int groups = ceil_div(params.queries, kWarps);
  const LaunchShape copies{dim3(groups, clamped(resident_ctas(device) / groups, 1, 2 * params.heads)),
                           kThreads};
  return launch<append_packed_kernel>(copies, stream, params);
}

}  // namespace

Status check_append(const AppendParams& params, const DeviceInfo& device, cudaStream_t stream) {
  const int sequences_per_cta = sequences_per_cta_for(params, device);
  const LaunchShape shape{dim3(ceil_div(params.batch, sequences_per_cta)), kThreads};
  if (params.offsets != nullptr) return launch<check_packed_kernel>(shape, stream, params, sequences_per_cta);
  return launch<check_even_kernel>(shape, stream, params, sequences_per_cta);
}

Status append_to_cache(const AppendParams& params, const DeviceInfo& device, cudaStream_t stream) {
  if (params.offsets != nullptr) return append_packed(params, device, stream);
  const int sequences_per_cta = sequences_per_cta_for(params, device);
  const int groups = ceil_div(params.batch, sequences_per_cta);
  const int rows = sequences_per_cta * params.indices.appended * params.heads;
  const int ctas_per_group =
      max_of(min_of(ceil_div(rows, kWarps / 2), 2 * resident_ctas(device) / groups), 1);
  return launch<append_kernel>({dim3(groups, ctas_per_group), kThreads}, stream, params, sequences_per_cta);
}

}  // namespace flash_ext::attention
