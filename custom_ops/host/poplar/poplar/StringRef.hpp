#pragma once

#include <string>

namespace poplar {

class StringRef {
public:
  StringRef() = default;
  StringRef(const char *text) : text(text) {}
  StringRef(const std::string &text) : text(text) {}
  operator std::string() const { return text; }

private:
  std::string text;
};

} // namespace poplar
