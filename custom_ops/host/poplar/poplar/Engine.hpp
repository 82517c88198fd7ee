#pragma once

#include <poplar/Device.hpp>
#include <poplar/Graph.hpp>

namespace poplar {

// The simulator runs an op's program itself. See Device.hpp.
class Engine {
public:
  Engine(const Graph &, program::Program, const OptionFlags & = {}) { lacks(); }
  Engine(const Graph &, ArrayRef<program::Program>, const OptionFlags & = {}) { lacks(); }
  void load(const Device &) { lacks(); }
  void run(unsigned = 0) { lacks(); }
  void readTensor(StringRef, void *, void *) { lacks(); }
  void writeTensor(StringRef, const void *, const void *) { lacks(); }
  void connectStream(StringRef, void *, void * = nullptr) { lacks(); }

private:
  [[noreturn]] static void lacks() { ipu_host::lacks("poplar::Engine"); }
};

void copyFloatToDeviceHalf(const Target &target, const float *src, void *dst, std::size_t numElements);
void copyDeviceHalfToFloat(const Target &target, const void *src, float *dst, std::size_t numElements);

} // namespace poplar
