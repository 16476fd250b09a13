// Where a thread has no room for both dK and dV, backward makes S three times and dP twice. Or else the
// launch for dQ stores P and dS, and dK and dV are then plain products. To bound the memory, the two launches
// take the queries a chunk at a time.
#pragma once

#include "attention/model/problem.h"

namespace flash_ext::attention {

// Some groups, as WorkOrder counts them, with the same queries in each of their heads.
struct Chunk {
  Range groups;
  Range queries;  // They start on a multiple of a block.
};

// The stored scores of a chunk. A strip has one head's P or dS for 64 queries, and only for the keys that
// those see. It is a run of pieces of 16 keys, in each of which a thread of the warpgroup has 16 bytes.
struct StoredScores {
  enum Matrix { kProbabilities, kGradient, kMatrices };
  static constexpr int kStripQueries = 64;
  static constexpr int kPieceKeys = 16;
  static constexpr int kPieceBytes = kStripQueries * kPieceKeys * 2;

  char* data;
  float*
      sums;  // of the groups' dK and dV over their earlier chunks, in the order of the threads that hold them
  int strips_per_head;
  int pieces_per_strip;

  // Room for any strip of the band.
  static int most_pieces(const Band& band) {
    const int64_t seen = int64_t{band.hi} - band.lo + kStripQueries - 1;
    return min_of<int64_t>(ceil_div<int64_t>(seen, kPieceKeys) + 1, ceil_div(band.cols, kPieceKeys));
  }

  // The keys of the strip that starts at `query`, in whole pieces.
  static FLASH_EXT_HOST_DEVICE Range keys_of(const Band& band, int query) {
    const Range seen = band.seen_by_any({query, query + kStripQueries});
    return seen.empty() ? Range{0, 0} : Range{seen.begin & -kPieceKeys, round_up(seen.end, kPieceKeys)};
  }

  FLASH_EXT_HOST_DEVICE char* strip(const Problem& problem, const Chunk& chunk, int sequence, int head,
                                    int query, int matrix) const {
    const int head_in_chunk = sequence * problem.heads_q + head - chunk.groups.begin * problem.group_size();
    const int index = head_in_chunk * strips_per_head + (query - chunk.queries.begin) / kStripQueries;
    return data + int64_t{index * kMatrices + matrix} * pieces_per_strip * kPieceBytes;
  }
};

}  // namespace flash_ext::attention
