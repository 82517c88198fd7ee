// What a schema's inference function is written with. It compiles and is never called: the simulator takes an op's
// shapes from Op::setup, as a PopART session does.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <poplar/exceptions.hpp>
#include <string>

namespace ONNX_NAMESPACE {

struct TensorProto {
  enum DataType { UNDEFINED, FLOAT, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE, UINT32 };
};

struct AttributeProto {
  enum AttributeType { UNDEFINED, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS };
};

struct TensorShapeProto {
  struct Dimension {
    int64_t dim_value() const { return value; }
    void set_dim_value(int64_t extent) { value = extent; }
    int64_t value;
  };
  int dim_size() const { return dims.size(); }
  const Dimension &dim(int i) const { return dims.at(i); }
  Dimension *add_dim() { return &*dims.emplace(dims.end()); }
  std::deque<Dimension> dims;
};

struct TypeProto {
  struct Tensor {
    const TensorShapeProto &shape() const { return extents; }
    TensorShapeProto *mutable_shape() { return &extents; }
    int elem_type() const { return type; }
    void set_elem_type(int given) { type = given; }
    TensorShapeProto extents;
    int type;
  };
  const Tensor &tensor_type() const { return tensor; }
  Tensor *mutable_tensor_type() { return &tensor; }
  Tensor tensor;
};

struct InferenceContext {
  virtual ~InferenceContext() = default;
  virtual size_t getNumInputs() const = 0;
  virtual size_t getNumOutputs() const = 0;
  virtual const TypeProto *getInputType(size_t index) const = 0;
  virtual TypeProto *getOutputType(size_t index) = 0;
};

using InferenceFunction = std::function<void(InferenceContext &)>;

[[noreturn]] inline void lacksInference() { ipu_host::lacks("ONNX's shape inference"); }
inline int64_t getAttribute(InferenceContext &, const std::string &, int64_t) { lacksInference(); }
inline bool hasInputShape(InferenceContext &, size_t) { lacksInference(); }
inline const TensorShapeProto &getInputShape(InferenceContext &, size_t) { lacksInference(); }
inline TensorShapeProto *getOutputShape(InferenceContext &, size_t) { lacksInference(); }
inline void updateOutputElemType(InferenceContext &, size_t, int) { lacksInference(); }
inline void propagateElemTypeFromInputToOutput(InferenceContext &, size_t, size_t) { lacksInference(); }
inline void propagateShapeFromInputToOutput(InferenceContext &, size_t, size_t) { lacksInference(); }
inline void propagateShapeAndTypeFromFirstInput(InferenceContext &) { lacksInference(); }

} // namespace ONNX_NAMESPACE
