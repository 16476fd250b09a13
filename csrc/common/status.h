// How launchers report failure: they never throw, print or exit.
#pragma once

#include <string>
#include <utility>

namespace flash_ext {

class [[nodiscard]] Status {
 public:
  Status() = default;
  static Status error(std::string message) { return Status(std::move(message)); }

  bool ok() const { return message_.empty(); }
  const std::string& message() const { return message_; }

 private:
  explicit Status(std::string message) : message_(std::move(message)) {}
  std::string message_;
};

}  // namespace flash_ext

#define FLASH_EXT_RETURN_IF_ERROR(expression)                                      \
  do {                                                                             \
    if (::flash_ext::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)
