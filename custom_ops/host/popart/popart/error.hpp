#pragma once

#include <popart/logging.hpp>
#include <stdexcept>

namespace popart {

// Each {} in the message takes the next argument.
class error : public std::runtime_error {
public:
  template <class... Args>
  explicit error(const std::string &message, const Args &...args)
      : std::runtime_error(logging::format(message, args...)) {}
};

class internal_error : public error {
public:
  using error::error;
};

} // namespace popart
