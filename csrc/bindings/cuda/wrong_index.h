// The host's side of attention/model/wrong_index.h.
#pragma once

#include "attention/model/wrong_index.h"

namespace flash_ext::bindings {

// For the kernels of a call. The whole process shares one record.
attention::IndexReporter index_reporter(attention::Caller caller);

// If a kernel has recorded a wrong index by now, clears the record and raises it. It does not wait.
void raise_wrong_index();

}  // namespace flash_ext::bindings
