#pragma once

#include <functional>
#include <map>
#include <popart/attributes.hpp>
#include <popart/operatoridentifier.hpp>
#include <popart/tensorinfo.hpp>

namespace popart {

class ShapeInferenceContext {
public:
  ShapeInferenceContext(const std::map<int, TensorInfo> &inputInfos, const Attributes &attributes, int outputSize)
      : inputs(inputInfos), attributes(attributes), outputSize(outputSize) {}

  const TensorInfo &inInfo(int index) const { return inputs.at(index); }
  const Shape &inShape(int index) const { return inInfo(index).shape(); }
  DataType inType(int index) const { return inInfo(index).dataType(); }
  TensorInfo &outInfo(int index) { return outputs[index]; }
  const std::map<int, TensorInfo> &getOutputInfos() { return outputs; }
  const Attributes &getAttributes() const { return attributes; }
  int getNumInputs() const { return inputs.size(); }
  int getNumOutputs() const { return outputSize; }
  bool hasAttribute(const std::string &key) const { return attributes.hasAttribute(key); }
  template <class T> T getAttribute(const std::string &key) { return attributes.getAttribute<T>(key); }
  template <class T> T getAttribute(const std::string &key, const T &defaultValue) {
    return attributes.getAttribute<T>(key, defaultValue);
  }

private:
  std::map<int, TensorInfo> inputs, outputs;
  Attributes attributes;
  int outputSize;
};

using ShapeInferenceFunction = std::function<void(ShapeInferenceContext &)>;

class RegisterShapeInferenceFunction {
public:
  RegisterShapeInferenceFunction(const OperatorIdentifier &opid, ShapeInferenceFunction function) {
    functions()[opid] = function;
  }
  static std::map<OperatorIdentifier, ShapeInferenceFunction> &functions();
};

} // namespace popart
