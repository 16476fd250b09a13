// The small kernels before and after decoding.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/plan/decode_plan.h"

namespace flash_ext::attention {

// A cache is written where it lies, so here no stride is special.
template <class Element>
struct StridedTensor : HeadTensor<Element> {
  int64_t channel_stride;

  FLASH_EXT_HOST_DEVICE Element& operator()(Place place, int head, int channel) const {
    return this->at(place.page, head, place.row)[channel * channel_stride];
  }
};

// New keys or new values, and where they go: to `rows`, or else to the three tensors of INT4.
struct Appended {
  StridedTensor<uint16_t> tokens;  // a page for each sequence
  int width;
  StridedTensor<uint16_t> rows;
  StridedTensor<uint32_t> words;
  StridedTensor<uint16_t> scale, offset;
  int group_shift;
};

struct AppendParams {
  DType dtype;
  int batch, tokens, heads, capacity;
  const int* lengths;
  Pages pages;
  Appended k_and_v[2];
};

// Drops a token whose slot or page does not exist.
Status append_to_cache(const AppendParams& params, cudaStream_t stream);

// Finishes the sequences that have several parts, joining those in a fixed order.
Status merge_splits(const DecodeParams& params, const DecodePlan& plan, cudaStream_t stream);

}  // namespace flash_ext::attention
