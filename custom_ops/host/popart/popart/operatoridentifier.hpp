#pragma once

#include <ostream>
#include <popart/names.hpp>
#include <tuple>

namespace popart {

namespace Domain {
constexpr const char *ai_onnx = "ai.onnx";
constexpr const char *ai_graphcore = "ai.graphcore";
} // namespace Domain

struct NumInputs {
  NumInputs(int count = 0) : min(count), max(count) {}
  NumInputs(int min, int max) : min(min), max(max) {}
  int min, max;
};

struct OperatorIdentifier {
  OperatorIdentifier(const OpDomain &domain, const OpType &type, OpVersion version, NumInputs inputs = {},
                     int outputs = 0)
      : domain(domain), type(type), version(version), numInputs(inputs), numOutputs(outputs) {}
  bool operator==(const OperatorIdentifier &other) const { return !(*this < other || other < *this); }
  bool operator!=(const OperatorIdentifier &other) const { return !(*this == other); }
  bool operator<(const OperatorIdentifier &other) const {
    return std::tie(domain, type, version) < std::tie(other.domain, other.type, other.version);
  }

  OpDomain domain;
  OpType type;
  OpVersion version;
  NumInputs numInputs;
  int numOutputs;
};

std::ostream &operator<<(std::ostream &stream, const OperatorIdentifier &opid);

} // namespace popart
