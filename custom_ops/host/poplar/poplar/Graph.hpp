#pragma once

#include <cassert>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <memory>
#include <poplar/DataStream.hpp>
#include <poplar/DebugContext.hpp>
#include <poplar/GraphElements.hpp>
#include <poplar/OptionFlags.hpp>
#include <poplar/PerfEstimateFunc.hpp>
#include <poplar/Program.hpp>
#include <poplar/Target.hpp>
#include <poplar/Tensor.hpp>
#include <poplar/TensorCloneMethod.hpp>
#include <poplar/VariableMappingMethod.hpp>
#include <tuple>
#include <type_traits>
#include <vector>

namespace ipu_host {
struct GraphState;
template <class T> using IfNumber = typename std::enable_if<std::is_arithmetic<T>::value>::type;
} // namespace ipu_host

namespace poplar {

// It changes with the stand-in, so that builds which are keyed on it are made again.
inline const char *packageHash() { return std::getenv("IPU_STAND_IN") ? std::getenv("IPU_STAND_IN") : "stand-in"; }
inline const char *versionString() { return "3.4.0 (host stand-in)"; }

enum class CodeletFileType { PreprocessedAsmSource, AsmSource, CSource, CppSource, IrSource, Object, Auto };

class Graph {
public:
  using TileToTensorMapping = std::vector<std::vector<Interval>>;

  // What `addVertex` joins to a field: a tensor, a list of them, or a number.
  class ConnectionDesc {
  public:
    ConnectionDesc(StringRef field, Tensor t) : field(field), tensors{std::move(t)} {}
    ConnectionDesc(StringRef field, ArrayRef<Tensor> ts) : field(field), tensors(ts.begin(), ts.end()), list(true) {}
    template <class T, class = ipu_host::IfNumber<T>>
    ConnectionDesc(StringRef field, T v) : field(field), number{static_cast<double>(v)} {}

    std::string field;
    std::vector<Tensor> tensors;
    std::vector<double> number;
    bool list = false;
  };

  explicit Graph(const Target &target);
  ~Graph();
  const Target &getTarget() const;

  // A folder's codelets are linked into its library, and any `src` makes all of them available. For a library that
  // was built by other means, `src` is a source file, which is compiled now, or what popc made of one.
  bool addCodelets(StringRef src, CodeletFileType type = CodeletFileType::Auto, StringRef compileFlags = "");
  bool hasCodelet(StringRef codeletName) const;

  Tensor addVariable(const Type &type, ArrayRef<std::size_t> shape, const DebugContext &debugContext = {});
  Tensor addVariable(const Type &type, ArrayRef<std::size_t> shape, VariableMappingMethod mappingMethod,
                     const DebugContext &debugContext = {});
  template <class T, class = ipu_host::IfNumber<T>>
  Tensor addConstant(const Type &type, ArrayRef<std::size_t> shape, T val,
                     const DebugContext &debugContext = {"<const>"}) {
    return constant(type, shape, {static_cast<double>(val)}, debugContext);
  }
  template <class T>
  Tensor addConstant(const Type &type, ArrayRef<std::size_t> shape, ArrayRef<T> values,
                     const DebugContext &debugContext = {"<const>"}) {
    return constant(type, shape, std::vector<double>(values.begin(), values.end()), debugContext);
  }
  template <class T>
  Tensor addConstant(const Type &type, ArrayRef<std::size_t> shape, const T *val,
                     const DebugContext &debugContext = {"<const>"}) {
    std::size_t count = 1;
    for (const auto extent : shape)
      count *= extent;
    return addConstant(type, shape, ArrayRef<T>(val, count), debugContext);
  }
  Tensor clone(const Type &type, const Tensor &t, const DebugContext &debugContext = {},
               TensorCloneMethod method = TensorCloneMethod::PRESERVE_ORDER_UNLESS_ALIASES);
  Tensor clone(const Tensor &t, const DebugContext &debugContext = {},
               TensorCloneMethod method = TensorCloneMethod::PRESERVE_ORDER_UNLESS_ALIASES);

  void setTileMapping(VertexRef v, unsigned tileNum);
  void setTileMapping(const Tensor &t, unsigned tileNum);
  void setTileMapping(const Tensor &t, const TileToTensorMapping &mapping);
  TileToTensorMapping getTileMapping(const Tensor &t, bool requireComplete = true) const;
  std::vector<std::vector<Interval>> getSortedContiguousRegions(const Tensor &t, ArrayRef<Interval> regions) const;

  ComputeSet addComputeSet(const DebugContext &debugContext = {});
  VertexRef addVertex(ComputeSet cs, StringRef vertexType);
  VertexRef addVertex(ComputeSet cs, StringRef vertexType, ArrayRef<ConnectionDesc> connections);
  void connect(FieldRef field, const Tensor &tensor);
  void connect(FieldRef field, ArrayRef<Tensor> tensors);
  template <class T, class = ipu_host::IfNumber<T>> void connect(FieldRef field, T v) {
    connectNumber(field, static_cast<double>(v));
  }
  void setFieldSize(FieldRef field, std::size_t size);
  template <class T, class = ipu_host::IfNumber<T>> void setInitialValue(FieldRef field, T val) {
    setState(field, {static_cast<double>(val)});
  }
  template <class T> void setInitialValue(FieldRef field, const std::vector<T> &val) {
    setState(field, std::vector<double>(val.begin(), val.end()));
  }
  template <class T, class = ipu_host::IfNumber<T>> void setInitialValue(const Tensor &t, T val) {
    initialise(t, {static_cast<double>(val)});
  }
  template <class T> void setInitialValue(const Tensor &t, ArrayRef<T> values) {
    initialise(t, std::vector<double>(values.begin(), values.end()));
  }
  // One worker's cycles for a Vertex, and the whole tile's for a MultiVertex.
  void setPerfEstimate(const VertexRef &v, std::uint64_t cycles, std::uint64_t flops = 0);
  void registerPerfEstimator(StringRef vertexTypeName, PerfEstimateFunc f);

  void createHostRead(StringRef, const Tensor &) { ipu_host::lacks("poplar::Graph::createHostRead"); }
  void createHostWrite(StringRef, const Tensor &) { ipu_host::lacks("poplar::Graph::createHostWrite"); }
  DataStream addDeviceToHostFIFO(StringRef, const Type &, std::size_t) { ipu_host::lacks("poplar::DataStream"); }
  DataStream addHostToDeviceFIFO(StringRef, const Type &, std::size_t) { ipu_host::lacks("poplar::DataStream"); }

  ipu_host::GraphState &state() const { return *impl; }

private:
  Tensor constant(const Type &type, ArrayRef<std::size_t> shape, const std::vector<double> &values,
                  const DebugContext &debugContext);
  void initialise(const Tensor &t, const std::vector<double> &values);
  void connectNumber(const FieldRef &field, double value);
  void setState(const FieldRef &field, const std::vector<double> &values);

  std::unique_ptr<ipu_host::GraphState> impl;
};

} // namespace poplar
