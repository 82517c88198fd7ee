#pragma once

#include <popart/op.hpp>
#include <poplar/Graph.hpp>

namespace popart {
namespace popx {

class Devicex;

enum class InputCreatorType { CanCreate, CanUnwind, CanCreateOrUnwind, Deadend, CanDelegate, CanDelegateOrUnwind };

poplar::Type popType(DataType type);
inline poplar::Type popType(const TensorInfo &info) { return popType(info.dataType()); }

class Opx {
public:
  Opx(Op *op, Devicex *devicex) : op_p(op), dv_p(devicex) {}
  virtual ~Opx() = default;
  virtual void grow(poplar::program::Sequence &) const;

  // How PopART lays out an op's inputs. Here they are always spread evenly over the tiles.
  virtual InputCreatorType getInputCreatorType(InIndex) const { return InputCreatorType::Deadend; }
  virtual poplar::Tensor createInput(InIndex, const poplar::DebugNameAndId &) const { return {}; }
  virtual std::set<TensorId> mustExistBeforeCreate(InIndex) const { return {}; }
  virtual poplar::Tensor unwindTensorLayout(poplar::Tensor tensor, InIndex, OutIndex) const { return tensor; }
  virtual view::RegMap unwindRegion(InIndex, OutIndex) const { return {}; }

  poplar::Graph &graph() const;
  bool hasOutput(OutIndex index) const { return op_p->hasOutput(index); }
  bool hasInput(InIndex index) const { return op_p->hasInput(index); }
  const poplar::Tensor &getInTensor(InIndex index) const;
  void setOutTensor(OutIndex index, const poplar::Tensor &tensor) const;
  TensorId inId(InIndex index) const { return "input " + std::to_string(index); }
  TensorId outId(OutIndex index) const { return "output " + std::to_string(index); }
  const poplar::Tensor &getOutTensor(OutIndex index) const;
  poplar::Tensor getScalarVariable(const poplar::Type &type, const std::string &name) const;
  poplar::Tensor getConst(const poplar::Type &type, const std::vector<size_t> &shape, double val,
                          const std::string &name) const;
  const poplar::Tensor &get(TensorId id) const;
  void insert(TensorId id, const poplar::Tensor &tensor) const;
  const TensorInfo &inInfo(InIndex index) const { return op_p->inInfo(index); }
  const Shape &inShape(InIndex index) const { return op_p->inShape(index); }
  const TensorInfo &outInfo(OutIndex index) const { return static_cast<const Op *>(op_p)->outInfo(index); }
  const Shape &outShape(OutIndex index) const { return op_p->outShape(index); }
  poplar::Tensor cloneNcopy(poplar::program::Sequence &prog, const poplar::Tensor &tensor,
                            const std::string name = "") const;
  const poplar::DebugNameAndId getDebugNameAndId(const std::string name = "") const { return name; }
  poplar::DebugContext debugContext(const std::string name = "") const { return name; }

  template <class OP> OP &getOp() const {
    requireClass<OP>(op_p);
    return *dynamic_cast<OP *>(op_p);
  }
  template <class OP> void verifyOp(Op *op) { requireClass<OP>(op); }
  template <class OP> void verifyOp(Op *op, const OperatorIdentifier &opid) {
    verifyOp<OP>(op, std::vector<OperatorIdentifier>{opid});
  }
  template <class OP> void verifyOp(Op *op, std::vector<OperatorIdentifier> opids) {
    for (const auto &opid : opids)
      if (op->opid == opid)
        return;
    throw error("verifyOp does not list {}", op->opid);
  }

  Op *op_p;

protected:
  Devicex *dv_p;

private:
  template <class OP> static void requireClass(const Op *op) {
    if (!op->isConvertibleTo<OP>())
      throw error("the Op of {} is not of the class that its Opx expects", op->opid);
  }
};

} // namespace popx
} // namespace popart
