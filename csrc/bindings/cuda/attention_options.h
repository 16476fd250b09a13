// The attention options as an op receives them. attention_options.cpp turns them into the kernels' data.
#pragma once

#include "attention/model/options.h"
#include "bindings/cuda/torch_support.h"

namespace flash_ext::bindings {

#define TENSOR_AS_MEMBER(name) const OptionalTensor& name;
#define SCALAR_AS_MEMBER(schema_type, cpp_type, name) cpp_type name;

struct AttentionOptions {
  FLASH_EXT_ATTENTION_OPTIONS(TENSOR_AS_MEMBER, SCALAR_AS_MEMBER)
};

// An op's parameters for the options, each with the comma before it, and the struct made of them.
#define TENSOR_AS_PARAMETER(name) , const OptionalTensor& name
#define SCALAR_AS_PARAMETER(schema_type, cpp_type, name) , cpp_type name
#define AND_OPTION_PARAMETERS FLASH_EXT_ATTENTION_OPTIONS(TENSOR_AS_PARAMETER, SCALAR_AS_PARAMETER)

#define TENSOR_AS_VALUE(name) name,
#define SCALAR_AS_VALUE(schema_type, cpp_type, name) name,
#define OPTIONS (AttentionOptions{FLASH_EXT_ATTENTION_OPTIONS(TENSOR_AS_VALUE, SCALAR_AS_VALUE)})

}  // namespace flash_ext::bindings
