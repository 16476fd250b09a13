// Finds sequences that would append to the same slot of a page, where one's token would replace the other's.
#pragma once

#include "attention/model/cache.h"

namespace flash_ext::attention {

// The slots that one sequence appends to in one page.
struct AppendedRun {
  Range rows;  // empty if there is no such run
  int page;
  int sequence, column;

  // The most pages that one sequence's new tokens can touch.
  static FLASH_EXT_DEVICE int most_per_sequence(const CacheIndices& indices) {
    return indices.appended == 0 ? 0 : 1 + ceil_div(indices.appended - 1, indices.pages.page_size());
  }

  // Runs are numbered with that many for each sequence.
  static FLASH_EXT_DEVICE AppendedRun at(const CacheIndices& indices, int index, int per_sequence) {
    const Pages& pages = indices.pages;
    const int sequence = index / per_sequence, length = indices.lengths[sequence];
    if (!indices.has_room(length)) return {{0, 0}, 0, sequence, 0};
    const int column = pages.column_of(length) + index % per_sequence, origin = column * pages.page_size();
    const Range rows =
        Range{length - origin, length + indices.appended - origin} & Range{0, pages.page_size()};
    const int page = rows.empty() ? -1 : pages.row_of(sequence)[column];
    return {pages.has(page) ? rows : Range{0, 0}, page, sequence, column};
  }
};

// By a CTA of kThreads, which calls mark(sequence) for each of its own sequences that shares a slot. It puts
// its own runs in a hash table by page, as many at a time as it has threads, and looks up all others there.
template <int kThreads, class Mark>
FLASH_EXT_DEVICE void find_shared_slots(const CacheIndices& indices, int batch, Range sequences, Mark mark) {
  constexpr int kEndOfList = -1;
  __shared__ AppendedRun runs[kThreads];
  __shared__ int first_in_bucket[kThreads], next_in_bucket[kThreads];
  const auto bucket_of = [&](int page) -> int& {
    return first_in_bucket[__umulhi(page * 0x9E3779B9u, kThreads)];
  };
  const int per_sequence = AppendedRun::most_per_sequence(indices), end = sequences.end * per_sequence;

  if (batch * per_sequence == 1) return;
  for (int first = sequences.begin * per_sequence; first < end; first += kThreads) {
    first_in_bucket[threadIdx.x] = kEndOfList;
    __syncthreads();  // Every bucket is empty before the first is filled,
    if (first + threadIdx.x < end) {
      const AppendedRun& own = runs[threadIdx.x] =
          AppendedRun::at(indices, first + threadIdx.x, per_sequence);
      if (!own.rows.empty()) next_in_bucket[threadIdx.x] = atomicExch(&bucket_of(own.page), threadIdx.x);
    }
    __syncthreads();  // and complete before the first is searched.
    for (int index = threadIdx.x; index < batch * per_sequence; index += kThreads) {
      const AppendedRun other = AppendedRun::at(indices, index, per_sequence);
      for (int at = bucket_of(other.page); at != kEndOfList; at = next_in_bucket[at]) {
        const AppendedRun& own = runs[at];
        if (first + at == index || own.page != other.page || !own.rows.overlaps(other.rows)) continue;
        mark(own.sequence);
        indices.reporter.report({IndexKind::kSharedSlot, {}, own.sequence, other.sequence, own.column});
      }
    }
    __syncthreads();  // The searches end before the table is used again.
  }
}

}  // namespace flash_ext::attention
