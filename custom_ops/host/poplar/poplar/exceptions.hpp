#pragma once

#include <stdexcept>
#include <string>

namespace poplar {

struct poplar_error : std::runtime_error {
  explicit poplar_error(const std::string &message) : std::runtime_error(message) {}
};

} // namespace poplar

namespace ipu_host {

// For what is declared only so that a file which mentions it compiles.
[[noreturn]] inline void lacks(const std::string &name) {
  throw poplar::poplar_error("the host stand-in does not have " + name);
}

} // namespace ipu_host
