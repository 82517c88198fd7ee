// What a pattern sees of a model. It may read all of it. A call that would change it throws, and the session is refused.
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
  void addVarInit(const TensorId &, const TensorInfo &, const void *) { Op::rewrites("addVarInit"); }
  void addConstInit(const TensorId &, const TensorInfo &, const void *) { Op::rewrites("addConstInit"); }

  std::map<TensorId, std::shared_ptr<Tensor>> all;
};

class Graph {
public:
  Ir &getIr() { return ir; }
  Tensors &getTensors() { return tensors; }
  const std::map<OpId, std::unique_ptr<Op>> &getOps() const { return ops; }
  Op *getOp(OpId id) const { return ops.at(id).get(); }

  OpId moveIntoGraph(std::unique_ptr<Op>) { Op::rewrites("moveIntoGraph"); }
  template <class OP, class... Args> OP *createOp(Args &&...) { Op::rewrites("createOp"); }
  void eraseOp(OpId) { Op::rewrites("eraseOp"); }

  Ir ir;
  Tensors tensors;
  std::map<OpId, std::unique_ptr<Op>> ops;
};

} // namespace popart
