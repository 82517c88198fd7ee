// What a pattern sees of a model, and may change.
#pragma once

#include <popart/ir.hpp>
#include <popart/op.hpp>

namespace popart {

class Tensors {
public:
  bool contains(const TensorId &id) const { return all.count(id) != 0; }
  Tensor *get(const TensorId &id) const {
    if (!contains(id))
      throw error("the graph has no tensor '{}'", id);
    return all.at(id).get();
  }
  void addActGrad(const TensorId &);
  void addVarInit(const TensorId &, const TensorInfo &, const void *);
  void addConstInit(const TensorId &, const TensorInfo &, const void *);

  std::map<TensorId, std::shared_ptr<Tensor>> all;
};

class Graph {
public:
  Ir &getIr() { return ir; }
  Tensors &getTensors() { return tensors; }
  const std::map<OpId, std::unique_ptr<Op>> &getOps() const { return ops; }
  Op *getOp(OpId id) const { return ops.at(id).get(); }

  OpId moveIntoGraph(std::unique_ptr<Op>);
  template <class OP, class... Args> OP *createOp(Args &&...args) {
    return static_cast<OP *>(getOp(moveIntoGraph(std::make_unique<OP>(std::forward<Args>(args)...))));
  }
  void eraseOp(OpId);

  Ir ir;
  Tensors tensors;
  std::map<OpId, std::unique_ptr<Op>> ops;
  OpId nextId = 0;
};

} // namespace popart
