#pragma once

#include <ostream>

namespace popart {

enum class DataType {
  UINT8,
  INT8,
  UINT16,
  INT16,
  INT32,
  INT64,
  UINT32,
  UINT64,
  BOOL,
  FLOAT,
  FLOAT16,
  BFLOAT16,
  DOUBLE,
  UNDEFINED
};

std::ostream &operator<<(std::ostream &stream, const DataType &type);

} // namespace popart
