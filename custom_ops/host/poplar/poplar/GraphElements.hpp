#pragma once

#include <cstddef>
#include <string>

namespace ipu_host {
struct Vertex;
struct ComputeSet;
} // namespace ipu_host

namespace poplar {

class FieldRef {
public:
  FieldRef operator[](std::size_t i) const { return {vertex, name, static_cast<long>(i)}; }

  ipu_host::Vertex *vertex;
  std::string name;
  long index; // -1 for the whole field
};

class VertexRef {
public:
  FieldRef operator[](const std::string &fieldName) const { return {vertex, fieldName, -1}; }

  ipu_host::Vertex *vertex = nullptr;
};

class ComputeSet {
public:
  ipu_host::ComputeSet *set = nullptr;
};

} // namespace poplar
