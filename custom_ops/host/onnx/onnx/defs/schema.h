// A schema gives PopART's builder the shapes of an op's results, which the simulator takes from Op::setup.
#pragma once

#include <onnx/defs/shape_inference.h>
#include <vector>

namespace ONNX_NAMESPACE {

class OpSchema {
public:
  enum FormalParameterOption { Single, Optional, Variadic };
  using Text = const std::string &;

  OpSchema &SetDoc(Text) { return *this; }
  OpSchema &Input(int, Text, Text, Text, FormalParameterOption = Single) { return *this; }
  OpSchema &Output(int, Text, Text, Text, FormalParameterOption = Single) { return *this; }
  template <class Default = bool> OpSchema &Attr(Text, Text, AttributeProto::AttributeType, Default = {}) {
    return *this;
  }
  OpSchema &TypeConstraint(Text, std::vector<const char *>, Text) { return *this; }
  OpSchema &TypeAndShapeInferenceFunction(InferenceFunction) { return *this; }
};

struct OpSchemaRegistry {
  struct DomainToVersionRange {
    static DomainToVersionRange &Instance() {
      static DomainToVersionRange range;
      return range;
    }
    void AddDomainToVersion(const std::string &, int, int) {}
  };
};

template <class Name> OpSchema GetOpSchema();
inline void RegisterSchema(OpSchema &&) {}

} // namespace ONNX_NAMESPACE

#define ONNX_OPERATOR_SET_SCHEMA_CLASS_NAME(domain, version, name) name##_##domain##_ver##version
#define ONNX_OPERATOR_SET_SCHEMA_EX(name, domain, domainText, version, inStaticOpset, schema)                          \
  class ONNX_OPERATOR_SET_SCHEMA_CLASS_NAME(domain, version, name);                                                    \
  template <> OpSchema GetOpSchema<ONNX_OPERATOR_SET_SCHEMA_CLASS_NAME(domain, version, name)>() { return schema; }
