#pragma once

#include <popart/datatype.hpp>
#include <popart/error.hpp>
#include <popart/names.hpp>

namespace popart {

class TensorInfo {
public:
  TensorInfo() = default;
  TensorInfo(DataType type, const Shape &shape) : type(type), dims(shape) {}
  TensorInfo(const std::string &name, const Shape &shape);
  std::string data_type() const { return logging::format("{}", type); }
  void set(DataType newType, const Shape &newShape) { *this = {newType, newShape}; }
  void set(DataType newType) { type = newType; }
  DataType dataType() const { return type; }
  const Shape &shape() const { return dims; }
  std::vector<size_t> shape_szt() const { return {dims.begin(), dims.end()}; }
  Rank rank() const { return dims.size(); }
  int64_t dim(int i) const;
  int64_t nelms() const;
  bool operator==(const TensorInfo &other) const { return type == other.type && dims == other.dims; }
  bool operator!=(const TensorInfo &other) const { return !(*this == other); }

private:
  DataType type = DataType::UNDEFINED;
  Shape dims;
};

std::ostream &operator<<(std::ostream &stream, const TensorInfo &info);

} // namespace popart
