#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

namespace poplar {

// Only named by PopLibs' own headers, against which an op can then be checked.
class ProfileValue {
public:
  using Map = std::map<std::string, ProfileValue>;
  using Vector = std::vector<ProfileValue>;
  template <class T> ProfileValue(const T &) {}
};

} // namespace poplar
