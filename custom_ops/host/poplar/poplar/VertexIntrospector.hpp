#pragma once

#include <poplar/GraphElements.hpp>

namespace poplar {

class FieldData {
public:
  std::size_t size() const;
  FieldData operator[](std::size_t i) const { return {field[i]}; }

  FieldRef field;
};

class VertexIntrospector {
public:
  FieldData getFieldInfo(const std::string &name) const { return {vertex[name]}; }

  VertexRef vertex;
};

} // namespace poplar
