#pragma once

#include <initializer_list>
#include <poplar/Type.hpp>
#include <sstream>
#include <string>

namespace poputil {

template <class... Args> std::string templateVertex(const std::string &name, Args &&...args) {
  std::ostringstream text;
  const char *separator = "<";
  text << std::boolalpha << name;
  for (const bool written : std::initializer_list<bool>{(text << separator << args, separator = ",", true)...})
    static_cast<void>(written);
  text << (*separator == ',' ? ">" : "");
  return text.str();
}

} // namespace poputil
