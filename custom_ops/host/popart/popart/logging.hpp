// Messages at POPART_LOG_LEVEL or above go to stderr. Each {} takes the next argument.
#pragma once

#include <popart/util.hpp>
#include <sstream>
#include <string>

namespace popart {
namespace logging {

enum class Level { Trace, Debug, Info, Warn, Err, Critical, Off };

inline std::string format(const std::string &message) { return message; }
template <class T, class... Rest> std::string format(const std::string &message, const T &first, const Rest &...rest) {
  const auto hole = message.find("{}");
  if (hole == std::string::npos)
    return message;
  std::ostringstream text;
  text << message.substr(0, hole) << first << format(message.substr(hole + 2), rest...);
  return text.str();
}

bool isEnabled(Level level);
void write(Level level, const std::string &message);

#define IPU_HOST_LEVEL(name, level)                                                                                    \
  template <class... Args> void name(const std::string &message, const Args &...args) {                                \
    if (isEnabled(Level::level))                                                                                       \
      write(Level::level, format(message, args...));                                                                   \
  }

namespace levels {
// clang-format off
IPU_HOST_LEVEL(trace, Trace) IPU_HOST_LEVEL(debug, Debug) IPU_HOST_LEVEL(info, Info)
IPU_HOST_LEVEL(warn, Warn) IPU_HOST_LEVEL(err, Err) IPU_HOST_LEVEL(crit, Critical)
// clang-format on
using logging::isEnabled;
} // namespace levels

#undef IPU_HOST_LEVEL

// PopART's modules have one level here.
using namespace levels;
namespace builder = levels;
namespace devicex = levels;
namespace ir = levels;
namespace op = levels;
namespace opx = levels;
namespace pattern = levels;
namespace session = levels;
namespace tensor = levels;
namespace transform = levels;

} // namespace logging
} // namespace popart
