// The checks on a table of pages before an append: every slot in use has a page, and no new token lands on
// another new token, or on an older one that its own sequence still sees.
#pragma once

#include "attention/passes/cache_passes.h"

namespace flash_ext::attention {

// How many queries each sequence has, and how the runs that it appends to are numbered. A sequence has a run
// for each page that its new tokens could touch, so some are empty.
struct EvenBatch {
  const AppendParams& params;
  int runs = 1 + ceil_div(max(params.indices.appended - 1, 0), params.indices.pages.page_size());

  FLASH_EXT_DEVICE bool has_wrong_offset(int) const { return false; }
  FLASH_EXT_DEVICE int queries(int) const { return params.queries; }
  FLASH_EXT_DEVICE int first_run(int sequence) const { return sequence * runs; }
  FLASH_EXT_DEVICE int sequence_of_run(int run) const { return run / runs; }
};

// The same for packed tokens, once `tokens_of` is filled.
struct PackedBatch {
  const AppendParams& params;

  FLASH_EXT_DEVICE bool has_wrong_offset(int sequence) const { return params.tokens_of[sequence].end < 0; }
  FLASH_EXT_DEVICE int queries(int sequence) const {
    const Range tokens = params.tokens_of[sequence];
    return max(tokens.end - tokens.begin, 0);
  }
  FLASH_EXT_DEVICE int first_token(int sequence) const {
    return sequence < params.batch ? params.tokens_of[sequence].begin : params.queries;
  }
  FLASH_EXT_DEVICE int first_run(int sequence) const {
    return 2 * sequence + params.indices.pages.column_of(first_token(sequence));
  }
  FLASH_EXT_DEVICE int sequence_of_run(int run) const {
    return last_where([&](int sequence) { return first_run(sequence) <= run; });
  }
  // A token in no sequence gets a neighbour.
  FLASH_EXT_DEVICE int sequence_of_token(int token) const {
    return last_where([&](int sequence) { return first_token(sequence) <= token; });
  }

  template <class Test>
  FLASH_EXT_DEVICE int last_where(Test passes) const {
    int low = 0;
    for (int high = params.batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      (passes(middle) ? low : high) = middle;
    }
    return low;
  }
};

// Some slots of one sequence, within one page.
struct PageRun {
  Range rows;  // empty if there is no such run
  int page;
  int sequence, column;

  static FLASH_EXT_DEVICE Range rows_of(const Pages& pages, Range slots, int column) {
    const int origin = column * pages.page_size();
    return Range{slots.begin - origin, slots.end - origin} & Range{0, pages.page_size()};
  }

  template <class Batch>
  static FLASH_EXT_DEVICE PageRun appended(const Batch& batch, int index) {
    const CacheIndices& indices = batch.params.indices;
    const Pages& pages = indices.pages;
    const int sequence = batch.sequence_of_run(index), length = indices.lengths[sequence];
    const int tokens = indices.new_tokens(batch.queries(sequence));
    if (!indices.has_room(length, tokens)) return {{0, 0}, 0, sequence, 0};
    const int column = pages.column_of(length) + index - batch.first_run(sequence);
    const Range rows =
        column < pages.columns ? rows_of(pages, {length, length + tokens}, column) : Range{0, 0};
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

// By a CTA of kThreads, which calls mark(sequence) for each of its own sequences that fails, and ends with a
// barrier. It takes the runs that those append to a table at a time, and looks up all other runs there.
template <int kThreads, class Batch, class Mark>
FLASH_EXT_DEVICE void check_pages(const Batch& batch, Range sequences, Mark mark) {
  __shared__ RunTable<kThreads> table;
  const AppendParams& params = batch.params;
  const CacheIndices& indices = params.indices;
  const auto refuse = [&](const PageRun& own, int other_sequence) {
    mark(own.sequence);
    indices.reporter.report({IndexKind::kSharedSlot, {}, own.sequence, other_sequence, own.column});
  };
  const int end = batch.first_run(sequences.end);

  for (int first = batch.first_run(sequences.begin); first < end; first += kThreads) {
    const int own_index = first + threadIdx.x;
    table.fill(own_index < end ? PageRun::appended(batch, own_index) : PageRun{{0, 0}, 0, 0, 0});

    for (int index = batch.first_run(0) + threadIdx.x; index < batch.first_run(params.batch);
         index += kThreads) {
      const PageRun other = PageRun::appended(batch, index);
      table.for_each_in_page(other.page, [&](const PageRun& own) {
        const bool same = own.sequence == other.sequence && own.column == other.column;
        if (!same && own.rows.overlaps(other.rows)) refuse(own, other.sequence);
      });
    }

    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      const int queries = batch.queries(sequence);
      const Range used = indices.slots_in_use(sequence, queries, params.window_left);
      const Range older{used.begin, used.end - indices.new_tokens(queries)};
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
