// What planning needs to know about a GPU. Plain data, so that tests can describe a GPU that they lack.
#pragma once

#include <cstdint>

namespace flash_ext {

struct DeviceInfo {
  int capability;  // major * 10 + minor
  int sm_count;
  int smem_per_block;  // bytes, with opt-in
  int64_t l2_bytes;
};

}  // namespace flash_ext
