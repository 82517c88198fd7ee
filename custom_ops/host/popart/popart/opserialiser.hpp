#pragma once

#include <string>

namespace popart {

// PopART compares these attributes when it outlines. The stand-in runs one op at a time.
class OpSerialiserBase {
public:
  template <class T> void appendAttribute(const std::string &, const T &) {}
};

} // namespace popart
