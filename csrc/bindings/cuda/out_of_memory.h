#pragma once

#include <cstddef>

namespace flash_ext::bindings {

// After an allocation on the current GPU has failed: asks for as much again, to let torch raise its own
// error.
void raise_if_out_of_memory(size_t bytes);

}  // namespace flash_ext::bindings
