#include "attention/passes/passes.h"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

__global__ void clear_counters_kernel(Counters counters) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  for (int* counter : counters.pointers) {
    if (counter != nullptr) *counter = 0;
  }
}

}  // namespace

Status clear_counters(const Counters& counters, cudaStream_t stream) {
  return launch<clear_counters_kernel>({1, 1}, stream, counters);
}

}  // namespace flash_ext::attention
