#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace popart {

// Each {} in the message takes the next argument.
class error : public std::runtime_error {
public:
  template <class... Args>
  explicit error(const std::string &message, const Args &...args) : std::runtime_error(fill(message, args...)) {}

private:
  static std::string fill(const std::string &message) { return message; }
  template <class T, class... Rest>
  static std::string fill(const std::string &message, const T &first, const Rest &...rest) {
    const auto hole = message.find("{}");
    if (hole == std::string::npos)
      return message;
    std::ostringstream text;
    text << message.substr(0, hole) << first << fill(message.substr(hole + 2), rest...);
    return text.str();
  }
};

} // namespace popart
