#pragma once

#include <poplar/DebugContext.hpp>

// The arguments are for profiles, which the stand-in does not write.
#define DI_ARGS(...) 0

namespace poputil {

class PoplibsOpDebugInfo : public poplar::DebugInfo {
public:
  PoplibsOpDebugInfo(const poplar::DebugContext &debugContext, int = 0, const std::string & = "")
      : DebugInfo(debugContext, "poplibs") {}
  template <class T> void addOutput(const T &) {}
  void addOutputs(int) {}
};

} // namespace poputil
