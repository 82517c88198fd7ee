// Ops share their files with programs that drive a device themselves. Those compile, and say so if they are run.
#pragma once

#include <poplar/Target.hpp>
#include <poplar/exceptions.hpp>

namespace poplar {

class Device {
public:
  bool attach() const { ipu_host::lacks("poplar::Device"); }
  void detach() const { ipu_host::lacks("poplar::Device"); }
  unsigned getId() const { ipu_host::lacks("poplar::Device"); }
  const Target &getTarget() const { ipu_host::lacks("poplar::Device"); }
  Device createVirtualDevice(unsigned) { ipu_host::lacks("poplar::Device"); }
};

} // namespace poplar
