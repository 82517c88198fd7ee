#pragma once

#include <functional>
#include <popart/op.hpp>

namespace popart {

class OpDefinition {
public:
  using DataTypes = std::vector<DataType>;
  struct Input {
    Input(std::string, DataTypes, bool = false) {}
  };
  struct Output {
    Output(std::string, DataTypes) {}
  };
  struct Attribute {
    Attribute(std::string) {}
  };
  using Inputs = std::vector<Input>;
  using Outputs = std::vector<Output>;
  using Attributes = std::map<std::string, Attribute>;

  // As in PopART, a definition documents an op and is not enforced.
  OpDefinition() {}
  OpDefinition(Inputs, Outputs, Attributes) {}
};

using OpDefinitions = std::map<OperatorIdentifier, OpDefinition>;

class OpCreatorInfo {
public:
  const OperatorIdentifier &opid;
  const Op::Settings &settings;
  const Attributes &attributes;
};

class OpManager {
public:
  using OpFactoryFunc = std::function<std::unique_ptr<Op>(const OpCreatorInfo &)>;
  static std::map<OperatorIdentifier, OpFactoryFunc> &factories();
};

template <class OP> class OpCreator {
public:
  OpCreator(const OpDefinitions &opDefinitions, bool isPublic = true)
      : OpCreator(
            opDefinitions,
            [](const OpCreatorInfo &info) { return std::unique_ptr<Op>(new OP(info.opid, info.settings)); }, isPublic) {
  }
  OpCreator(const OpDefinitions &opDefinitions, OpManager::OpFactoryFunc func, bool = true) {
    for (const auto &definition : opDefinitions)
      OpManager::factories()[definition.first] = func;
  }
};

} // namespace popart
