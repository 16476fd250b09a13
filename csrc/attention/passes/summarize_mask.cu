// Sorts tiles into those that the masks leave empty, partial and full, lists those that are not empty, and
// writes a dense mask's bits for the partial ones. A CTA makes one record of the MaskTable, and a team of
// lanes sorts one tile at a time: a warp, or fewer lanes where a tile has few entries.
#include "attention/passes/passes.h"
#include "common/fragment.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLeastWarps = 4, kMaxWarps = 32;
// What a tile has, beside the flags of Tile::masked.
constexpr int kSomeVisible = 4, kSomeHidden = Tile::kByEntries;
constexpr int kPiece = sizeof(uint4);
constexpr int kMostTilesInShared = 4096;

FLASH_EXT_DEVICE int read_row(const uint8_t* entries, int64_t stride, unsigned width, unsigned team) {
  int has = 0;
#pragma unroll 8
  for (unsigned key = threadIdx.x % team; key < width; key += team)
    has |= entries[key * stride] ? kSomeVisible : kSomeHidden;
  return has;
}

// What this lane's share of a tile has. `aligned` says that rows are made of 16-byte pieces.
FLASH_EXT_DEVICE int read_tile(const uint8_t* matrix, const ScoreTensor& mask, bool aligned, Range queries,
                               Range keys, unsigned team) {
  const uint8_t* const corner = matrix + queries.begin * mask.query_stride + keys.begin * mask.key_stride;
  const unsigned height = queries.end - queries.begin, width = keys.end - keys.begin;
  uint32_t visible = 0, hidden = 0;
  if (aligned && width % kPiece == 0) {
    const unsigned pieces = width / kPiece;
#pragma unroll 8
    for (unsigned i = threadIdx.x % team; i < height * pieces; i += team) {
      const uint4 piece = reinterpret_cast<const uint4*>(corner + i / pieces * mask.query_stride)[i % pieces];
      for (const uint32_t word : {piece.x, piece.y, piece.z, piece.w}) {
        visible |= word;
        hidden |= (word - 0x01010101) & ~word & 0x80808080;  // Not 0 if a byte is.
      }
    }
  } else {
    if (height == 1) return read_row(corner, mask.key_stride, width, team);
    // A lane that has seen both kinds of entry knows enough. Past the end, it reads the last one again.
    constexpr int kAtOnce = 16;
    for (unsigned key = threadIdx.x % team; key < width; key += team) {
      const uint8_t* const column = corner + key * mask.key_stride;
      for (unsigned first = 0; first < height && !(visible && hidden); first += kAtOnce) {
#pragma unroll
        for (unsigned i = 0; i < kAtOnce; ++i) {
          const uint8_t entry = column[min(first + i, height - 1) * mask.query_stride];
          visible |= entry;
          hidden |= entry == 0;
        }
      }
    }
  }
  return (visible ? kSomeVisible : 0) | (hidden ? kSomeHidden : 0);
}

// The same for a mask of blocks.
FLASH_EXT_DEVICE int read_blocks(const BlockMask& mask, int batch, int head, Range queries, Range keys) {
  const int last = (1 << mask.size_log2) - 1;
  int has = 0;
  for (int query = queries.begin; query < queries.end; query = (query | last) + 1) {
    for (int key = keys.begin; key < keys.end; key = (key | last) + 1) {
      const int state = mask.state_at(batch, head, query, key);
      has |= (state > BlockMask::kHidden ? kSomeVisible : 0) |
             (state != BlockMask::kVisible ? Tile::kByBlocks : 0);
    }
  }
  return has;
}

// By one warp. `has` says what each tile has, and may be the same memory as `gaps`.
FLASH_EXT_DEVICE void list_tiles(const int* has, int* before, int* gaps, int tiles, int tile_cols) {
  int listed = tiles;  // The first tile that is not empty keeps its position.
  for (int first = 0; first < tiles && listed == tiles; first += 32) {
    const int tile = first + threadIdx.x;
    const unsigned visible = __ballot_sync(kWholeWarp, tile < tiles && (has[tile] & kSomeVisible));
    if (visible != 0) listed = first + __ffs(visible) - 1;
  }
  Range full = Range::none();
  for (int first = 0; first < tiles; first += 32) {
    const int tile = first + threadIdx.x;
    const int own = tile < tiles ? has[tile] : 0;
    const unsigned visible = __ballot_sync(kWholeWarp, own & kSomeVisible);
    const int index = listed + __popc(visible & ((1u << threadIdx.x) - 1));
    if (tile < tiles) before[tile] = index;
    if (own & kSomeVisible) gaps[index] = (tile - index) * tile_cols + (own & Tile::kByAny);
    listed += __popc(visible);

    const unsigned starts = __ballot_sync(kWholeWarp, own == kSomeVisible);
    if (full.begin == kMaxLength && starts != 0)
      full.begin = __shfl_sync(kWholeWarp, index, __ffs(starts) - 1);
    const unsigned ends = __ballot_sync(kWholeWarp, own > kSomeVisible && index > full.begin);
    if (full.end == 0 && ends != 0) full.end = __shfl_sync(kWholeWarp, index, __ffs(ends) - 1);
  }
  if (threadIdx.x == 0)
    before[tiles] = listed, gaps[tiles] = full.begin, gaps[tiles + 1] = full.end > 0 ? full.end : listed;
}

// By the whole CTA, whose adjacent threads take adjacent rows or words. Columns of padding are hidden.
FLASH_EXT_DEVICE void write_bits(const Schedule& schedule, const ScoreTensor& mask, int batch, int head,
                                 Range rows, int tile) {
  constexpr int kWords = MaskBits::kWordsPerRow;
  const MaskBits& bits = schedule.mask.bits;
  if (bits.rows == 1) rows = {0, 1};
  const int64_t row_stride = schedule.rows_are_queries ? mask.query_stride : mask.key_stride;
  const int64_t col_stride = schedule.rows_are_queries ? mask.key_stride : mask.query_stride;
  const uint8_t* const matrix =
      static_cast<const uint8_t*>(mask.data) + (batch * mask.batch_stride + head * mask.head_stride);
  const int bytes = mask_word_bytes(schedule.tile_cols);
  for (int item = threadIdx.y * 32 + threadIdx.x; item < (rows.end - rows.begin) * kWords;
       item += blockDim.y * 32) {
    const int row = rows.begin + item / kWords;
    const auto coords = FragmentCoords::of_warp(0, tile * schedule.tile_cols, item % kWords);
    uint32_t word = 0;
    const int cols_left = min(schedule.band.cols - coords.first_col, schedule.tile_cols);
    const uint8_t* pair = matrix + (row * row_stride + coords.first_col * col_stride);
#pragma unroll
    for (int c = 0; c < 32; c += 2, pair += 8 * col_stride) {
      if (coords.col_step(c) < cols_left) word |= uint32_t{pair[0] != 0} << c;
      if (coords.col_step(c + 1) < cols_left) word |= uint32_t{pair[col_stride] != 0} << (c + 1);
    }
    char* const to = bits.data + (bits.first_word(batch, head, tile) + bits.word_of(row, item)) * bytes;
    for (int byte = 0; byte < bytes; ++byte) to[byte] = static_cast<char>(word >> 8 * byte);
  }
}

__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    summarize_mask_kernel(const __grid_constant__ Schedule schedule, ScoreTensor mask, BlockMask block_mask,
                          int heads_per_record, bool aligned, int team) {
  __shared__ int has_in_shared[kMostTilesInShared];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (schedule.is_idle()) return;
  const MaskTable& table = schedule.mask;
  const int block = blockIdx.x % table.blocks;
  const int head = blockIdx.x / table.blocks % table.heads, batch = blockIdx.x / table.blocks / table.heads;
  int* const before = table.record(batch, head, block);
  int* const gaps = before + table.tiles + 1;
  int* const has = table.tiles <= kMostTilesInShared ? has_in_shared : gaps;
  const Range rows{block * schedule.block_rows, min((block + 1) * schedule.block_rows, schedule.band.rows)};

  for (int first = threadIdx.y * 32 / team; first < table.tiles; first += blockDim.y * 32 / team) {
    const int tile = first + threadIdx.x / team;
    const Range cols{tile * schedule.tile_cols, min((tile + 1) * schedule.tile_cols, schedule.band.cols)};
    const Range queries = schedule.rows_are_queries ? rows : cols,
                keys = schedule.rows_are_queries ? cols : rows;
    int found = 0;
    for (int member = 0; member < heads_per_record && tile < table.tiles; ++member) {
      const int query_head = head * heads_per_record + member;
      int own = block_mask.states != nullptr ? read_blocks(block_mask, batch, query_head, queries, keys)
                                             : kSomeVisible;
      if (mask.data != nullptr && (own & kSomeVisible)) {
        const auto* const matrix = static_cast<const uint8_t*>(mask.data) +
                                   (batch * mask.batch_stride + query_head * mask.head_stride);
        own = (own & Tile::kByBlocks) |
              read_tile(matrix, mask, aligned, mask.query_stride == 0 ? Range{0, 1} : queries,
                        mask.key_stride == 0 ? Range{0, 1} : keys, team);
      }
      found |= own;
    }
    for (int distance = 1; distance < team; distance *= 2)
      found |= __shfl_xor_sync(kWholeWarp, found, distance);
    if (threadIdx.x % team == 0 && tile < table.tiles) has[tile] = found;
  }
  __syncthreads();  // Every tile is sorted.

  for (int first = 0; table.bits.data != nullptr && first < table.tiles; first += 32) {
    const int own = first + threadIdx.x;
    constexpr int kPartial = kSomeVisible | kSomeHidden;
    unsigned partial = __ballot_sync(kWholeWarp, own < table.tiles && (has[own] & kPartial) == kPartial);
    for (; partial != 0; partial &= partial - 1) {
      for (int member = 0; member < heads_per_record; ++member) {
        write_bits(schedule, mask, batch, head * heads_per_record + member, rows, first + __ffs(partial) - 1);
      }
    }
  }
  __syncthreads();  // The list may overwrite what was read above.
  if (threadIdx.y == 0) list_tiles(has, before, gaps, table.tiles, schedule.tile_cols);
}

}  // namespace

Status summarize_mask(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  const ScoreTensor& mask = params.options.mask;
  // A block of keys meets every head of its group with one list of tiles.
  const BlockMask& block_mask = params.options.block_mask;
  const int heads_per_record =
      (mask.head_stride | block_mask.head_stride) == 0 ? 1 : params.problem.heads_q / schedule.mask.heads;
  const int64_t steps =
      reinterpret_cast<intptr_t>(mask.data) | mask.batch_stride | mask.head_stride | mask.query_stride;
  const bool aligned = mask.key_stride == 1 && steps % kPiece == 0;
  // A lane has eight loads in flight, and the least CTA should have work for all of its lanes.
  const int keys = schedule.rows_are_queries ? schedule.tile_cols : schedule.block_rows;
  const int most_queries = schedule.rows_are_queries ? schedule.block_rows : schedule.tile_cols;
  const int queries = mask.query_stride == 0 ? 1 : min_of(most_queries, params.problem.seqlen_q());
  int team = 1;
  while (
      mask.data != nullptr && team < 32 &&
      (8 * team < queries * keys / (aligned ? kPiece : 1) || schedule.mask.tiles <= 16 / team * kLeastWarps))
    team *= 2;
  const LaunchShape shape{
      static_cast<unsigned>(schedule.mask.records()),
      dim3(32, clamped(ceil_div(schedule.mask.tiles, 32 / team), kLeastWarps, kMaxWarps))};
  return launch<summarize_mask_kernel>(shape, stream, schedule, mask, block_mask, heads_per_record, aligned,
                                       team);
}

}  // namespace flash_ext::attention
