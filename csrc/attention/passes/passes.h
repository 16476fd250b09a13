// The small kernels that run before and after the main ones.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/model/workspace.h"
#include "common/status.h"

namespace flash_ext::attention {

// A kernel and not a memset, so that the launches on both sides of it can overlap their start-up.
Status reset_ticket_counter(int* counter, cudaStream_t stream);

// The result of forward when there are no keys at all.
Status fill_empty_rows(const ForwardParams& params, cudaStream_t stream);

// Writes each query's row terms and resets the ticket counters.
Status prepare_backward(const BackwardParams& params, const BackwardWorkspace& workspace,
                        cudaStream_t stream);

// Adds the partial sums of dK and dV, in a fixed order, and rounds them.
Status sum_partial_gradients(const BackwardParams& params, const BackwardWorkspace& workspace, int splits,
                             cudaStream_t stream);

}  // namespace flash_ext::attention
