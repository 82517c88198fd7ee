#pragma once

#include <initializer_list>
#include <poplar/StringRef.hpp>
#include <utility>

namespace poplar {

// Options tune the real libraries without changing results, so the stand-in ignores them.
class OptionFlags {
public:
  using OptionFlag = std::pair<const std::string, std::string>;
  OptionFlags() = default;
  OptionFlags(std::initializer_list<OptionFlag> &&) {}
  void set(StringRef, StringRef) {}
};

} // namespace poplar
