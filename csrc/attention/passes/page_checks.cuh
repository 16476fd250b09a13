// The checks on a table of pages before an append: every slot in use has a page, and no new token lands on
// another new token, or on an older one that its own sequence still sees.
#pragma once

#include "attention/passes/cache_passes.h"

namespace flash_ext::attention {

// Some slots of one sequence, within one page.
struct PageRun {
  Range rows;  // empty if there is no such run
  int page;
  int sequence, column;

  static FLASH_EXT_DEVICE Range rows_of(const Pages& pages, Range slots, int column) {
    const int origin = column * pages.page_size();
    return Range{slots.begin - origin, slots.end - origin} & Range{0, pages.page_size()};
  }

  // The runs that are appended to are numbered, with `per_sequence` for each sequence.
  static FLASH_EXT_DEVICE PageRun appended(const CacheIndices& indices, int index, int per_sequence) {
    const Pages& pages = indices.pages;
    const int sequence = index / per_sequence, length = indices.lengths[sequence];
    if (!indices.has_room(length)) return {{0, 0}, 0, sequence, 0};
    const int column = pages.column_of(length) + index % per_sequence;
    const Range rows = rows_of(pages, {length, length + indices.appended}, column);
    const int page = rows.empty() ? -1 : pages.row_of(sequence)[column];
    return {pages.has(page) ? rows : Range{0, 0}, page, sequence, column};
  }
};

// A hash table by page, in shared memory, of one run for each thread of a CTA.
template <int kThreads>
class RunTable {
 public:
  FLASH_EXT_DEVICE void fill(const PageRun& own) {
    first_in_bucket_[threadIdx.x] = kEndOfList;
    runs_[threadIdx.x] = own;
    __syncthreads();  // Every bucket is empty before the first is filled,
    if (!own.rows.empty()) next_in_bucket_[threadIdx.x] = atomicExch(&bucket_of(own.page), threadIdx.x);
    __syncthreads();  // and complete before the first is searched.
  }

  template <class Visit>
  FLASH_EXT_DEVICE void for_each_in_page(int page, Visit visit) {
    for (int at = bucket_of(page); at != kEndOfList; at = next_in_bucket_[at]) {
      if (runs_[at].page == page) visit(runs_[at]);
    }
  }

 private:
  static constexpr int kEndOfList = -1;

  FLASH_EXT_DEVICE int& bucket_of(int page) {
    return first_in_bucket_[__umulhi(page * 0x9E3779B9u, kThreads)];
  }

  PageRun runs_[kThreads];
  int first_in_bucket_[kThreads], next_in_bucket_[kThreads];
};

// The slots that are appended to, and the older ones that some query sees.
FLASH_EXT_DEVICE Range slots_in_use(const AppendParams& params, int sequence) {
  const Range held = params.indices.slots_of(sequence).held;
  const Band band = Band::of_window(params.queries, held.end - held.begin, params.window_left, -1);
  const int first_seen = params.queries > 0 ? held.begin + band.seen_by(0).begin : held.end;
  return {max(min(first_seen, held.end - params.indices.appended), 0), held.end};
}

// By a CTA of kThreads, which calls mark(sequence) for each of its own sequences that fails, and ends with a
// barrier. It takes the runs that those append to a table at a time, and looks up all other runs there.
template <int kThreads, class Mark>
FLASH_EXT_DEVICE void check_pages(const AppendParams& params, Range sequences, Mark mark) {
  __shared__ RunTable<kThreads> table;
  const CacheIndices& indices = params.indices;
  const auto refuse = [&](const PageRun& own, int other_sequence) {
    mark(own.sequence);
    indices.reporter.report({IndexKind::kSharedSlot, {}, own.sequence, other_sequence, own.column});
  };
  const int per_sequence = 1 + ceil_div(max(indices.appended - 1, 0), indices.pages.page_size());
  const int end = sequences.end * per_sequence;

  for (int first = sequences.begin * per_sequence; first < end; first += kThreads) {
    const int own_index = first + threadIdx.x;
    table.fill(own_index < end ? PageRun::appended(indices, own_index, per_sequence)
                               : PageRun{{0, 0}, 0, 0, 0});

    for (int index = threadIdx.x; index < params.batch * per_sequence; index += kThreads) {
      const PageRun other = PageRun::appended(indices, index, per_sequence);
      table.for_each_in_page(other.page, [&](const PageRun& own) {
        const bool same = own.sequence == other.sequence && own.column == other.column;
        if (!same && own.rows.overlaps(other.rows)) refuse(own, other.sequence);
      });
    }

    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      const Range used = slots_in_use(params, sequence), older{used.begin, used.end - indices.appended};
      indices.pages.for_each<4>(sequence, used, [&](int column, int page) {
        if (!indices.pages.has(page)) {
          mark(sequence);
          indices.report_page(sequence, column);
        }
        table.for_each_in_page(page, [&](const PageRun& own) {
          if (own.sequence == sequence && own.rows.overlaps(PageRun::rows_of(indices.pages, older, column)))
            refuse(own, sequence);
        });
      });
    }
    __syncthreads();  // The searches end before the table is filled again, or the marks are read.
  }
}

}  // namespace flash_ext::attention
