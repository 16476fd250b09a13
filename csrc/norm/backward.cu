// Norm backward. Blocks stay resident and stride over the rows of their segment, writing dx and adding to
// dweight and dshift in registers. A second kernel adds up the blocks' sums. Which block takes which row is
// fixed, and so is the order of every addition: the result is deterministic.
#include "common/launch.cuh"
#include "norm/statistics.cuh"
#include "norm/tiling.cuh"

namespace flash_ext {
namespace {

struct BackwardParams : NormBackward {
  const RowStatistics* statistics;  // for rows of several tiles
  uint32_t segment_rows;
  uint32_t chunks;               // blocks that share a segment
  uint32_t lookahead;            // steps between a row's prefetch and its use
  Rows weight_sums, shift_sums;  // one row for each block
};

// Adds up the sums of the block's teams and writes them to the block's row of `destination`.
template <int kVectors>
FLASH_EXT_DEVICE void store_block_sums(const Vector (&sums)[kVectors], const Rows& destination, int width) {
  if (destination.data == nullptr) return;
  const RowIndex index = flat_index(blockIdx.x);
  if (blockDim.y == 1) {
    const Row<Unaligned> row(destination, index, width);
#pragma unroll
    for (int k = 0; k < kVectors; ++k) row.store_simply(tile_column<kVectors>(k), sums[k]);
    return;
  }

  __shared__ Vector of_thread[kMaxNormThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, span = blockDim.x * kVectorSize;
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    __syncthreads();  // The readers of the round before are done.
    of_thread[thread] = sums[k];
    __syncthreads();
    const int first = tile_column<kVectors>(k) - threadIdx.x * kVectorSize;
#pragma unroll 1
    for (int i = thread; i < min(span, width - first); i += blockDim.x * blockDim.y) {
      float total = 0.0f;
#pragma unroll 4
      for (unsigned team = 0; team < blockDim.y; ++team) {
        total += of_thread[team * blockDim.x + i / kVectorSize][i % kVectorSize];
      }
      store_element(destination.start(index), first + i, destination.dtype, total);
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(kMaxNormThreads, 1)
    norm_backward(const __grid_constant__ BackwardParams p) {
  using T = typename Config::T;
  constexpr int kVectors = Config::kVectors;
  constexpr bool kResidual = Config::kResidual, kModulated = Config::kModulated;
  const auto column = [](int k) { return tile_column<kVectors>(k); };
  const uint32_t segment_start = blockIdx.x / p.chunks * p.segment_rows;
  const uint32_t block_start = blockIdx.x % p.chunks * blockDim.y, step = p.chunks * blockDim.y;
  const RowIndex first_index = p.space.locate(segment_start);
  const auto weight = Row<T>::optional(p.weight, first_index, p.space.width);

  // The modulated form is short of instruction slots, so it counts rows from the segment's first. Where that
  // takes more than one stride, launch_backward chooses AnyType.
  constexpr bool kFlat = kModulated && !kTypeVaries<T>;
  const auto locate = [&](uint32_t row) {
    return kFlat ? flat_index(row) : p.space.locate(segment_start + row);
  };
  const auto rebased = [&](Rows rows) {
    if (kFlat) rows.data = rows.start(first_index);
    return rows;
  };
  const Rows x_rows = rebased(p.x), dout_rows = rebased(p.dout), dx_rows = rebased(p.dx);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  // Where registers are short, weight and dsum are loaded where they are used, from the caches.
  constexpr bool kHalves = std::is_same_v<T, UnalignedHalves>;
  constexpr bool kRoomy = kVectors == kFewVectors && (kHalves || !kTypeVaries<T>);
  RawVector<T> raw_weight[kVectors];
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    if constexpr (kRoomy) raw_weight[k] = weight.load(column(k)), weight.put_in_order(raw_weight[k]);
  }
  Vector dweight[kVectors] = {}, dshift[kVectors] = {};
  TeamReducer team(/*own_barriers=*/true);

  // The sums leave room for few threads. Prefetches keep memory busy while those threads compute, and at
  // first while they wait for the weight.
  const auto prefetch = [&](uint32_t row) {
    if (row >= p.segment_rows) return;
    const RowIndex index = locate(row);
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      Row<T>(x_rows, index, p.space.width).prefetch(column(k));
      Row<T>(dout_rows, index, p.space.width).prefetch(column(k));
      if constexpr (kResidual) Row<T>(p.dsum, index, p.space.width).prefetch(column(k));
    }
  };
#pragma unroll 1
  for (uint32_t ahead = 0; ahead < p.lookahead; ++ahead) prefetch(block_start + threadIdx.y + ahead * step);

  for (uint32_t block_row = block_start; block_row < p.segment_rows; block_row += step) {
    const uint32_t row = block_row + threadIdx.y;
    const int width = row < p.segment_rows ? p.space.width : 0;
    const RowIndex index = locate(row);
    const Row<T> x(x_rows, index, width), dout(dout_rows, index, width), dsum(p.dsum, index, width);
    RawVector<T> raw_x[kVectors], raw_dout[kVectors], raw_dsum[kVectors];
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      raw_x[k] = x.load(column(k));
      raw_dout[k] = dout.load(column(k));
      if constexpr (kResidual && kRoomy) raw_dsum[k] = dsum.load(column(k));
    }
    prefetch(row + p.lookahead * step);
#pragma unroll
    for (int k = 0; k < kVectors; ++k) x.put_in_order(raw_x[k]), dout.put_in_order(raw_dout[k]);

    RowStatistics statistics = {};
    const auto c_of = [&](int k) {
      const Vector values = x.unpack(raw_x[k]);
      return kModulated ? center(values, statistics.mean, x, column(k)) : values;
    };
    const auto g_of = [&](int k) {
      const Vector factor = weight.unpack(kRoomy ? raw_weight[k] : weight.load(column(k)));
      return weighted(dout.unpack(raw_dout[k]), factor, p.weight_offset);
    };
    if (kVectors == kManyVectors && p.statistics != nullptr) {
      statistics = p.statistics[segment_start + row];
    } else {
      if (kModulated && p.centered) {
        float total = 0.0f;
#pragma unroll
        for (int k = 0; k < kVectors; ++k) total += sum_of(x.unpack(raw_x[k]));
        statistics.mean = team.sum(total) / p.space.width;
      }
      Floats<kModulated ? 3 : 2> sums = {};
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        const Vector c = c_of(k), g = g_of(k);
        sums[0] += dot(c, c);
        sums[1] += dot(g, c);
        if constexpr (kModulated) sums[2] += sum_of(g);
      }
      sums = team.reduce<Sum>(sums);
      statistics = statistics_of(p, statistics.mean, sums[0], sums[1], kModulated ? sums[2] : 0.0f);
      repair_overflow<T>(statistics, p, nullptr, &p.dout, segment_start + row);
    }
    if (width == 0) {  // With eps = 0 the statistics of a missing row are NaN.
      if constexpr (!kHalves) continue;
      statistics = {};  // The store needs the whole warp.
    }

    const Row<T> dx(dx_rows, index, width);
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if constexpr (!kRoomy) forget_unpacked(raw_x[k]), forget_unpacked(raw_dout[k]);
      const Vector c = c_of(k), g = g_of(k), incoming = dout.unpack(raw_dout[k]);
      Vector result;
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const float n = c[i] * statistics.rstd;
        const float rstd = statistics.rstd;
        result[i] = kModulated
                        ? fmaf(g[i], rstd, -fmaf(n, statistics.mean_gn * rstd, statistics.mean_g * rstd))
                        : (g[i] - n * statistics.mean_gn) * rstd;
        dweight[k][i] += incoming[i] * n;
        if constexpr (kModulated) dshift[k][i] += incoming[i];
      }
      if constexpr (kResidual) {
        const Vector addend = dsum.unpack(kRoomy ? raw_dsum[k] : dsum.load(column(k)));
        result = make_vector([&](int i) { return result[i] + addend[i]; });
        if constexpr (kTypeVaries<T>) {
          Row<T>::optional(p.dx_copy, index, width).store(column(k), result);
        }
      }
      dx.store(column(k), result);
    }
  }

  store_block_sums(dweight, p.weight_sums, p.space.width);
  if constexpr (kModulated) store_block_sums(dshift, p.shift_sums, p.space.width);
}

constexpr int kSumColumns = kWarpSize, kSumWarps = 16;

// Adds up the rows that the blocks of one segment left. blockIdx.y chooses dweight or dshift.
__global__ void __launch_bounds__(kSumColumns* kSumWarps)
    sum_chunks(const __grid_constant__ BackwardParams p) {
  constexpr int kBatch = 12;  // loads in flight; one batch covers a block for each SM of any current GPU
  const Rows& source = blockIdx.y == 0 ? p.weight_sums : p.shift_sums;
  const Rows& destination = blockIdx.y == 0 ? p.dweight : p.dshift;
  const uint32_t width = p.space.width, strips = ceil_div<uint32_t>(width, kSumColumns);
  const uint32_t segment = blockIdx.x / strips, column = blockIdx.x % strips * kSumColumns + threadIdx.x;
  const float* sums = reinterpret_cast<const float*>(source.start(flat_index(segment * p.chunks))) + column;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  float total = 0.0f;
  for (uint32_t first = threadIdx.y; first < p.chunks && column < width; first += kBatch * kSumWarps) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t chunk = first + i * kSumWarps;
      batch[i] = chunk < p.chunks ? sums[uint64_t{chunk} * width] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) total += batch[i];
  }

  __shared__ float of_warp[kSumWarps][kSumColumns];
  of_warp[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
#pragma unroll
  for (int warp = 1; warp < kSumWarps; ++warp) total += of_warp[warp][threadIdx.x];
  store_element(destination.start(flat_index(segment)), column, destination.dtype, total);
}

struct BackwardGeometry {
  NormTiling tiling;
  dim3 block;
  uint32_t chunks;
  uint32_t lookahead;
};

BackwardGeometry backward_geometry(const NormBackward& problem, const DeviceInfo& device) {
  constexpr int64_t kPrefetchBytes = 64 << 10;  // for each SM
  const NormTiling tiling = norm_tiling(problem.space.width);
  const int64_t rows = problem.space.count / problem.segments;
  const int64_t team_threads = team_block(tiling.lanes, 1).x;
  const dim3 block = team_block(tiling.lanes, min_of<int64_t>(kMaxNormThreads, rows * team_threads));
  const int64_t steps = ceil_div<int64_t>(rows, block.y);

  // One block for each SM, when that idles few of them. Else enough blocks to even out, of 8 steps or more.
  const int64_t columns = int64_t{problem.segments} * tiling.tiles;
  int64_t chunks = device.sm_count / columns;
  if (chunks * columns * 10 < device.sm_count * 9) {
    chunks = max_of(chunks, min_of(ceil_div<int64_t>(8 * device.sm_count, columns), steps / 8));
  }

  const int element_bytes = size_of(problem.x.dtype) + size_of(problem.dout.dtype);
  const int64_t step_bytes = int64_t{block.x} * block.y * tiling.vectors * kVectorSize * element_bytes;
  return {tiling, block, static_cast<uint32_t>(clamped<int64_t>(chunks, 1, steps)),
          static_cast<uint32_t>(clamped<int64_t>(kPrefetchBytes / step_bytes, 1, 4))};
}

// The room for one gradient's sums. A block that has a segment to itself needs none.
int64_t sums_floats(const NormBackward& problem, const Rows& gradient, uint32_t chunks) {
  return gradient.data != nullptr && chunks > 1 ? int64_t{problem.segments} * chunks * problem.space.width
                                                : 0;
}

Status launch_backward(const NormBackward& problem, const BackwardGeometry& geometry, float* workspace,
                       cudaStream_t stream) {
  const auto [tiling, block, chunks, lookahead] = geometry;
  RowStatistics* statistics = tiling.tiles > 1 ? reinterpret_cast<RowStatistics*>(workspace) : nullptr;
  if (statistics != nullptr) {
    FLASH_EXT_RETURN_IF_ERROR(measure_wide_rows({problem, {}, problem.dout, statistics}, stream));
  }

  BackwardParams params = {problem,       statistics, problem.space.count / problem.segments,
                           chunks,        lookahead,  problem.dweight,
                           problem.dshift};
  float* unused = workspace + statistics_floats(problem.space, tiling.tiles);
  unsigned gradients_to_sum = 0;
  for (Rows* sums : {&params.weight_sums, &params.shift_sums}) {
    if (const int64_t floats = sums_floats(problem, *sums, chunks); floats > 0) {
      *sums = dense_rows(unused, DType::kFloat32, problem.space.width);
      unused += floats;
      ++gradients_to_sum;
    }
  }

  const LaunchShape shape = {dim3(problem.segments * chunks, tiling.tiles), block};
  const auto run = [&](auto config) {
    return launch<norm_backward<decltype(config)>>(shape, stream, params);
  };
  const RowSpace& space = problem.space;
  const bool flat =
      !space.nested || params.segment_rows == 1 || params.segment_rows == space.sizes[0].value();
  Rows x = problem.x;
  if (!flat && problem.form == NormForm::kModulated)
    x.dtype = DType::kFloat32;  // which no fixed type matches
  FLASH_EXT_RETURN_IF_ERROR(with_norm_config(run, problem.form, tiling.vectors, x, problem.weight,
                                             problem.dout, problem.dsum, problem.dx, problem.dx_copy));
  if (gradients_to_sum == 0) return {};
  const dim3 grid(problem.segments * ceil_div(problem.space.width, kSumColumns), gradients_to_sum);
  return launch<sum_chunks>({grid, dim3(kSumColumns, kSumWarps)}, stream, params);
}

}  // namespace

int64_t workspace_floats(const NormBackward& problem, const DeviceInfo& device) {
  const BackwardGeometry geometry = backward_geometry(problem, device);
  return statistics_floats(problem.space, geometry.tiling.tiles) +
         sums_floats(problem, problem.dweight, geometry.chunks) +
         sums_floats(problem, problem.dshift, geometry.chunks);
}

Status run_norm(const NormBackward& problem, const DeviceInfo& device, float* workspace,
                cudaStream_t stream) {
  return launch_backward(problem, backward_geometry(problem, device), workspace, stream);
}

}  // namespace flash_ext
