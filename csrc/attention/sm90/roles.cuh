// The roles in a CTA: warpgroup 0 produces, and the others consume, taking turns at the tensor cores.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "attention/model/work_order.h"
#include "attention/sm90/pipeline.cuh"
#include "attention/sm90/wgmma.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention::sm90 {

inline constexpr int kSharedMemoryLimit = 227 * 1024;

constexpr int threads_for(int consumers) { return (consumers + 1) * kWarpgroupThreads; }

// The same value in every lane, said in a way that lets the compiler keep it in a uniform register.
FLASH_EXT_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// The first of this warp's 16 rows within its warpgroup's 64.
FLASH_EXT_DEVICE int row_of_warp() { return threadIdx.x % kWarpgroupThreads / 32 * 16; }

// The body of a kernel: sets up the barriers, then gives each warpgroup its role and its registers.
template <int kConsumers, class Shared, class Producer, class Consumer, class Args>
FLASH_EXT_DEVICE void run_roles(const Args& args) {
  static_assert(kConsumers == 2 || kConsumers == 3);
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);

  if (threadIdx.x == 0) {
    shared.init_barriers();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();  // Nobody touches a barrier before it is set up.
  let_next_kernel_start();

  if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (uniform(threadIdx.x / 32) == 0 && cute::elect_one_sync()) {
      // Consumers touch global memory only after the producer's first hand-over, so its wait covers them.
      wait_for_earlier_kernels();
      Producer{args, shared}.run();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer{args, shared, uniform(threadIdx.x / kWarpgroupThreads - 1)}.run();
  }
}

// A CTA's first item is its own index. Later ones come by a fixed stride, or from a counter that starts at 0.
FLASH_EXT_DEVICE int next_item_index(int index, const WorkOrder& order, int* ticket_counter) {
  return gridDim.x + (order.draws_tickets ? atomicAdd(ticket_counter, 1) : index);
}

// ptxas moves a wait for a product up to the nearest branch, above the arithmetic that was meant to run under
// that product. Waiting again for a stage that is already full costs nothing, and is such a branch.
template <int kWidth, int kStages>
FLASH_EXT_DEVICE void finish_before_waiting(Accumulator<kWidth>& values, const RingReader<kStages>& reader,
                                            RingBarriers<kStages>& ring) {
  pin(values);
  reader.wait(ring);
}

// Consumers start their products one after another, so that one's exponentials run under the next one's
// products. Consumer i waits on named barrier i + 1 for the consumer before it to pass the turn.
template <int kConsumers>
class Turns {
 public:
  FLASH_EXT_DEVICE explicit Turns(int consumer)
      : own_(consumer + 1), next_(consumer + 1 == kConsumers ? 1 : consumer + 2) {
    if (consumer + 1 == kConsumers) pass();
  }

  FLASH_EXT_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(kThreads) : "memory");
  }
  FLASH_EXT_DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  int own_;
  int next_;
};

}  // namespace flash_ext::attention::sm90
