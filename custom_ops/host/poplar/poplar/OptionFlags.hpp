#pragma once

#include <initializer_list>
#include <map>
#include <poplar/StringRef.hpp>
#include <utility>

namespace poplar {

// Most options only tune the real libraries. A call reads those that change its result.
class OptionFlags {
public:
  using OptionFlag = std::pair<const std::string, std::string>;
  OptionFlags() = default;
  OptionFlags(std::initializer_list<OptionFlag> &&list) : flags(list) {}
  void set(StringRef option, StringRef value) { flags[option] = value; }
  auto begin() const { return flags.begin(); }
  auto end() const { return flags.end(); }

private:
  std::map<std::string, std::string> flags;
};

} // namespace poplar
