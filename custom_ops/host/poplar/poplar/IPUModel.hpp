#pragma once

#include <poplar/Device.hpp>
#include <poplar/OptionFlags.hpp>

namespace poplar {

struct IPUModel {
  Device createDevice(OptionFlags = {}, bool = false) { ipu_host::lacks("poplar::IPUModel"); }
  unsigned numIPUs = 1, tilesPerIPU = 1472;
};

} // namespace poplar
