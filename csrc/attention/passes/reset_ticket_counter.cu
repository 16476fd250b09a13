#include "attention/passes/passes.h"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

__global__ void reset_counter_kernel(int* counter) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  *counter = 0;
}

}  // namespace

Status reset_ticket_counter(int* counter, cudaStream_t stream) {
  return launch<reset_counter_kernel>({1, 1}, stream, counter);
}

}  // namespace flash_ext::attention
