#include "attention/plan/chunks.h"

#include <cmath>

#include "attention/plan/cost_model.h"

namespace flash_ext::attention {
namespace {

constexpr int kBlock = kStoredTiles.rows();  // of queries and of keys

// The launch that stores would have to visit what a mask or a key range lets it skip, packed lengths are not
// known here, and a bias gets its gradient from a launch that holds keys.
bool may_store(const Problem& problem, const KernelId& kernel) {
  return kernel.family == Family::kSm90 && can_store_scores(kernel.dims) && problem.seqlen_k() > 0 &&
         !problem.packed && !problem.has_mask && !problem.has_key_range && !problem.bias.is_trained;
}

// Twice what q, k, v, the output and their gradients take, up to 1 GiB.
int64_t most_bytes(const Problem& problem) {
  const double rows = 1.0 * problem.batch * problem.heads_kv *
                      (1.0 * problem.group_size() * problem.seqlen_q() + problem.seqlen_k());
  const double tensors_and_gradients = 2 * rows * (problem.dims.qk + problem.dims.v) * size_of(problem.dtype);
  return static_cast<int64_t>(min_of(2 * tensors_and_gradients, 1.0 * (1 << 30)));
}

// Of P and dS, in all heads of a group.
int64_t bytes_per_strip(const Problem& problem) {
  return int64_t{StoredScores::kMatrices} * StoredScores::kPieceBytes *
         StoredScores::most_pieces(problem.band) * problem.group_size();
}

// Of dK and dV, which a group keeps from one chunk of its queries to the next.
int64_t bytes_of_sums(const Problem& problem, HeadDims dims) {
  return int64_t{round_up(problem.seqlen_k(), kBlock)} * (dims.qk + dims.v) * sizeof(float);
}

// The quickest of the sizes that it is shown.
struct Search {
  const Problem& problem;
  const DeviceInfo& gpu;
  const KernelId& kernel;
  const int all_groups = problem.batch * problem.heads_kv, all_blocks = ceil_div(problem.seqlen_q(), kBlock);
  const int64_t block_bytes = kBlock / StoredScores::kStripQueries * bytes_per_strip(problem);
  std::optional<Chunking> best = {};
  double least_time = HUGE_VAL;

  void within(int64_t bytes) {
    const int64_t wave = as_seen_by(kernel, gpu).sm_count;
    // The most of `count`, each with that many work items, that fill whole waves.
    const auto in_waves = [&](int64_t count, int64_t items) { return count * items / wave * wave / items; };
    const int64_t whole_groups = min_of<int64_t>(bytes / block_bytes / all_blocks, all_groups);
    consider(whole_groups, all_blocks);
    consider(in_waves(whole_groups, int64_t{all_blocks} * problem.group_size()), all_blocks);

    // With few keys for many queries, it takes several groups to keep the GPU busy with dK and dV.
    const int64_t results = int64_t{ceil_div(problem.seqlen_k(), kBlock)} * results_from_scores(kernel.dims);
    const int64_t groups = clamped<int64_t>(2 * gpu.sm_count / results, 1, all_groups);
    const int64_t blocks = (bytes / groups - bytes_of_sums(problem, kernel.dims)) / block_bytes;
    if (blocks < 1 || blocks >= all_blocks) return;
    consider(groups, ceil_div(all_blocks, ceil_div<int>(all_blocks, blocks)));
    consider(groups, in_waves(blocks, groups * problem.group_size()));
  }

  // Sizes come from the largest down. A smaller one saves memory, so it may be a little slower.
  void consider(int64_t groups, int64_t blocks) {
    constexpr double kSlowerButSmaller = 1.02;
    constexpr int kMostParts = 32;  // of a group's queries, which bounds the time that this takes
    if (groups < 1 || blocks * kMostParts < all_blocks) return;
    Chunking own{static_cast<int>(groups), static_cast<int>(blocks) * kBlock, 0};
    const int rest = all_groups % own.groups;
    const double launches =
        all_groups / own.groups * time_of(own.groups, own.queries) + time_of(rest, own.queries);
    own.time = time_with_stored_scores(problem, as_seen_by(kernel, gpu), launches);
    least_time = min_of(least_time, own.time);
    if (own.time <= kSlowerButSmaller * least_time) best = own;
  }

  double time_of(int groups, int queries) const {
    double time = 0;
    for (int query = 0; groups > 0 && query < problem.seqlen_q(); query += queries)
      time += chunk_time(problem, gpu, kernel,
                         {{0, groups}, {query, min_of(query + queries, problem.seqlen_q())}});
    return time;
  }
};

}  // namespace

std::optional<Chunking> Chunking::best(const Problem& problem, const DeviceInfo& gpu,
                                       const KernelId& kernel) {
  if (!may_store(problem, kernel)) return {};
  Search search{problem, gpu, kernel};
  for (const int divisor : {1, 2, 4}) search.within(most_bytes(problem) / divisor);
  return search.best;
}

StoredParts Chunking::reserve(const Problem& problem, HeadDims dims, Workspace& workspace) const {
  const int strips = queries / StoredScores::kStripQueries;
  const bool keeps_sums = queries < problem.seqlen_q();
  return {workspace.reserve<char>(groups * bytes_per_strip(problem) * strips),
          workspace.reserve<char>(keeps_sums ? groups * bytes_of_sums(problem, dims) : 0), strips};
}

}  // namespace flash_ext::attention
