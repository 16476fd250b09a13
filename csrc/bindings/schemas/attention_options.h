// The attention options as part of a schema. Each comes with the comma before it.
#pragma once

#include "attention/model/options.h"

#define TENSOR_IN_SCHEMA(name) ", Tensor? " #name
#define SCALAR_IN_SCHEMA(schema_type, cpp_type, name) ", " #schema_type " " #name
#define ATTENTION_OPTIONS FLASH_EXT_ATTENTION_OPTIONS(TENSOR_IN_SCHEMA, SCALAR_IN_SCHEMA)
