// Appending to a KV cache.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/model/int4_cache.h"
#include "common/device_info.h"
#include "common/status.h"

namespace flash_ext::attention {

// A cache is written where it lies, so here no stride is special.
template <class Element>
struct StridedTensor : HeadTensor<Element> {
  int64_t channel_stride;

  FLASH_EXT_HOST_DEVICE Element& operator()(Place place, int head, int channel) const {
    return this->at(place.page, head, place.row)[channel * channel_stride];
  }
};

// New keys or new values, and in a 16-bit cache where they go. The strides of `tokens` count elements of any
// type.
struct Appended {
  StridedTensor<uint16_t> tokens;  // a page for each sequence, or one for all that are packed
  int width;
  StridedTensor<uint16_t> rows;
};

struct AppendParams {
  DType dtype;
  int batch, heads;
  int queries;  // With the window, they say which of the earlier slots need a page.
  int window_left;
  CacheIndices indices;
  Appended k_and_v[2];
  bool* wrong_sequences;  // a result

  // When tokens are packed, `queries` counts them all.
  const int* offsets = nullptr;
  Range* tokens_of = nullptr;  // scratch, for each sequence; it ends at -1 if an offset is wrong
};

// Checks every index that the append or the attention after it uses. A sequence with a wrong one writes
// nothing.
Status append_to_cache(const AppendParams& params, const DeviceInfo& device, cudaStream_t stream);

// Only those checks.
Status check_append(const AppendParams& params, const DeviceInfo& device, cudaStream_t stream);

// After the checks, whose verdicts it reads. Without pages and offsets it needs none, and takes null.
Status append_to_int4_cache(const AppendParams& params, const Int4Cache& cache, const DeviceInfo& device,
                            cudaStream_t stream);

}  // namespace flash_ext::attention
