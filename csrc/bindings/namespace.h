// The op namespace, spelled once. A build may override it so that two copies can share a process.
#pragma once

#include <torch/csrc/stable/library.h>

#ifndef FLASH_EXT_NAMESPACE
#define FLASH_EXT_NAMESPACE flash_ext
#endif

// torch's macros paste their argument, so it takes one more level to expand it first.
#define FLASH_EXT_SCHEMAS_IN(ns, m) STABLE_TORCH_LIBRARY_FRAGMENT(ns, m)
#define FLASH_EXT_CUDA_OPS_IN(ns, m) STABLE_TORCH_LIBRARY_IMPL(ns, CUDA, m)
#define FLASH_EXT_OPS_WITHOUT_TENSORS_IN(ns, m) STABLE_TORCH_LIBRARY_IMPL(ns, CompositeExplicitAutograd, m)

#define FLASH_EXT_SCHEMAS(m) FLASH_EXT_SCHEMAS_IN(FLASH_EXT_NAMESPACE, m)
#define FLASH_EXT_CUDA_OPS(m) FLASH_EXT_CUDA_OPS_IN(FLASH_EXT_NAMESPACE, m)
#define FLASH_EXT_OPS_WITHOUT_TENSORS(m) FLASH_EXT_OPS_WITHOUT_TENSORS_IN(FLASH_EXT_NAMESPACE, m)
