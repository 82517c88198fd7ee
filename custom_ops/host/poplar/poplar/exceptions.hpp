#pragma once

#include <stdexcept>
#include <string>

namespace poplar {

struct poplar_error : std::runtime_error {
  explicit poplar_error(const std::string &message) : std::runtime_error(message) {}
};

} // namespace poplar
