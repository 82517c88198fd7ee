#pragma once

#include <poplar/Device.hpp>
#include <poplar/OptionFlags.hpp>
#include <vector>

namespace poplar {

class DeviceManager {
public:
  static DeviceManager createDeviceManager() { ipu_host::lacks("poplar::DeviceManager"); }
  std::vector<Device> getDevices(TargetType, unsigned, const OptionFlags & = {}) const {
    ipu_host::lacks("poplar::DeviceManager");
  }
};

} // namespace poplar
