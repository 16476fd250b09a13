// How backward cuts a problem into chunks whose P and dS it stores (model/stored_scores.h).
#pragma once

#include <optional>

#include "attention/plan/plan.h"

namespace flash_ext::attention {

struct Chunking {
  int groups;   // in a chunk
  int queries;  // of each of its heads
  double time;  // of the whole pass, as the cost model has it

  // The quickest that keeps to the bound on memory. None if the kernel or the problem cannot store.
  static std::optional<Chunking> best(const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel);

  // Calls visit(chunk) in the order of the launches.
  template <class Visit>
  void for_each(const Problem& problem, Visit visit) const {
    const int all_groups = problem.batch * problem.heads_kv, all_queries = problem.seqlen_q();
    for (int group = 0; group < all_groups; group += groups) {
      for (int query = (all_queries - 1) / queries * queries; query >= 0; query -= queries)
        visit(Chunk{{group, min_of(group + groups, all_groups)},
                    {query, min_of(query + queries, all_queries)}});
    }
  }

  StoredParts reserve(const Problem& problem, HeadDims dims, Workspace& workspace) const;
};

}  // namespace flash_ext::attention
