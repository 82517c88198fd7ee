#pragma once

#include <string>

namespace poplar {

class StringRef {
public:
  StringRef() = default;
  StringRef(const char *text) : text(text) {}
  StringRef(const std::string &text) : text(text) {}
  operator std::string() const { return text; }
  friend std::string operator+(const StringRef &a, const std::string &b) { return a.text + b; }

private:
  std::string text;
};

} // namespace poplar
