// Sorts the tiles of a dense mask into empty, partial and full, lists those that are not empty, and writes
// the bits of the partial ones. A CTA makes one record of the MaskTable, and a warp sorts one tile at a time.
#include "attention/passes/passes.h"
#include "attention/tile/fragment.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLeastWarps = 4, kMaxWarps = 32;
constexpr int kSomeVisible = 1, kSomeHidden = 2;
constexpr int kPiece = sizeof(uint4);

// `aligned` says that rows are made of 16-byte pieces.
FLASH_EXT_DEVICE int read_tile(const uint8_t* matrix, const ScoreTensor& mask, bool aligned, Range queries,
                               Range keys) {
  const uint8_t* const corner = matrix + queries.begin * mask.query_stride + keys.begin * mask.key_stride;
  const unsigned height = queries.end - queries.begin, width = keys.end - keys.begin;
  uint32_t visible = 0, hidden = 0;
  if (aligned && width % kPiece == 0) {
    const unsigned pieces = width / kPiece;
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < height * pieces; i += 32) {
      const uint4 piece = reinterpret_cast<const uint4*>(corner + i / pieces * mask.query_stride)[i % pieces];
      for (const uint32_t word : {piece.x, piece.y, piece.z, piece.w}) {
        visible |= word;
        hidden |= (word - 0x01010101) & ~word & 0x80808080;  // Not 0 if a byte is.
      }
    }
  } else {
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < height * width; i += 32) {
      const uint8_t entry = corner[i / width * mask.query_stride + i % width * mask.key_stride];
      visible |= entry;
      hidden |= entry == 0;
    }
  }
  return (__any_sync(kWholeWarp, visible) ? kSomeVisible : 0) |
         (__any_sync(kWholeWarp, hidden) ? kSomeHidden : 0);
}

// The first index in the range whose entry passes, or its end. By a whole warp.
template <class Test>
FLASH_EXT_DEVICE int first_where(const int* entries, Range range, Test test) {
  for (int first = range.begin; first < range.end; first += 32) {
    const int index = first + threadIdx.x;
    const unsigned passed = __ballot_sync(kWholeWarp, index < range.end && test(entries[index]));
    if (passed != 0) return first + __ffs(passed) - 1;
  }
  return range.end;
}

// On entry, `gaps` holds what each tile has.
FLASH_EXT_DEVICE void list_tiles(int* before, int* gaps, int tiles, int tile_cols) {
  const int first_listed = first_where(gaps, {0, tiles}, [](int has) { return has & kSomeVisible; });
  int listed = first_listed;
  for (int first = 0; first < tiles; first += 32) {
    const int tile = first + threadIdx.x;
    const int has = tile < tiles ? gaps[tile] : 0;
    const unsigned visible = __ballot_sync(kWholeWarp, has & kSomeVisible);
    const int index = listed + __popc(visible & ((1u << threadIdx.x) - 1));
    if (tile < tiles) before[tile] = index;
    if (has & kSomeVisible) gaps[index] = (tile - index) * tile_cols + ((has & kSomeHidden) != 0);
    listed += __popc(visible);
  }
  __syncwarp();  // Every gap is written.
  const int run_begin = first_where(gaps, {first_listed, listed}, [](int gap) { return gap == 0; });
  const int run_end = first_where(gaps, {run_begin, listed}, [](int gap) { return gap != 0; });
  if (threadIdx.x == 0) before[tiles] = listed, gaps[tiles] = run_begin, gaps[tiles + 1] = run_end;
}

// By the whole CTA, whose adjacent threads take adjacent rows or words. Columns of padding repeat the last.
FLASH_EXT_DEVICE void write_bits(const Schedule& schedule, const ScoreTensor& mask, int batch, int head,
                                 Range rows, int tile) {
  constexpr int kWords = MaskTable::kWordsPerRow;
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
#pragma unroll 8
    for (int c = 0; c < schedule.tile_cols / kWords; ++c) {
      const int col = min(coords.col(c), schedule.band.cols - 1);
      word |= uint32_t{matrix[row * row_stride + col * col_stride] != 0} << c;
    }
    char* const to = schedule.mask.bits +
                     (schedule.mask.first_word(batch, head, tile) + schedule.mask.word_of(row, item)) * bytes;
    for (int byte = 0; byte < bytes; ++byte) to[byte] = static_cast<char>(word >> 8 * byte);
  }
}

__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    summarize_mask_kernel(const __grid_constant__ Schedule schedule, ScoreTensor mask, int heads_per_record,
                          bool aligned) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (schedule.is_idle()) return;
  const MaskTable& table = schedule.mask;
  const int block = blockIdx.x % table.blocks;
  const int head = blockIdx.x / table.blocks % table.heads, batch = blockIdx.x / table.blocks / table.heads;
  int* const before = table.record(batch, head, block);
  int* const gaps = before + table.tiles + 1;
  const Range rows{block * schedule.block_rows, min((block + 1) * schedule.block_rows, table.rows)};

  for (int tile = threadIdx.y; tile < table.tiles; tile += blockDim.y) {
    const Range cols{tile * schedule.tile_cols, min((tile + 1) * schedule.tile_cols, schedule.band.cols)};
    const Range queries = mask.query_stride == 0 ? Range{0, 1} : schedule.rows_are_queries ? rows : cols;
    const Range keys = mask.key_stride == 0 ? Range{0, 1} : schedule.rows_are_queries ? cols : rows;
    int has = 0;
    for (int member = 0; member < heads_per_record; ++member) {
      const int64_t offset =
          batch * mask.batch_stride + (head * heads_per_record + member) * mask.head_stride;
      has |= read_tile(static_cast<const uint8_t*>(mask.data) + offset, mask, aligned, queries, keys);
    }
    if (threadIdx.x == 0) gaps[tile] = has;
  }
  __syncthreads();  // Every tile is sorted.

  for (int first = 0; table.varies_along_cols && first < table.tiles; first += 32) {
    const int own = first + threadIdx.x;
    unsigned partial =
        __ballot_sync(kWholeWarp, own < table.tiles && gaps[own] == kSomeVisible + kSomeHidden);
    for (; partial != 0; partial &= partial - 1) {
      for (int member = 0; member < heads_per_record; ++member) {
        write_bits(schedule, mask, batch, head * heads_per_record + member, rows, first + __ffs(partial) - 1);
      }
    }
  }
  __syncthreads();  // The list overwrites what was read above.
  if (threadIdx.y == 0) list_tiles(before, gaps, table.tiles, schedule.tile_cols);
}

}  // namespace

Status summarize_mask(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  const ScoreTensor& mask = params.options.mask;
  // A block of keys meets every head of its group with one list of tiles.
  const int heads_per_record = mask.head_stride == 0 ? 1 : params.problem.heads_q / schedule.mask.heads;
  const int64_t steps =
      reinterpret_cast<intptr_t>(mask.data) | mask.batch_stride | mask.head_stride | mask.query_stride;
  const LaunchShape shape{static_cast<unsigned>(schedule.mask.records()),
                          dim3(32, clamped(schedule.mask.tiles, kLeastWarps, kMaxWarps))};
  return launch<summarize_mask_kernel>(shape, stream, schedule, mask, heads_per_record,
                                       mask.key_stride == 1 && steps % kPiece == 0);
}

}  // namespace flash_ext::attention
