#pragma once

#include <popart/popx/opx.hpp>
#include <snap/Graph.hpp>
#include <snap/Program.hpp>

namespace popart {
namespace popx {

// An Opx in snap's types.
class PopOpx : public Opx {
public:
  PopOpx(Op *op, Devicex *devicex) : Opx(op, devicex), wrapped(Opx::graph()) {}
  virtual void grow(snap::program::Sequence &) const = 0;
  virtual snap::Tensor unwindTensorLayout(snap::Tensor tensor, InIndex, OutIndex) const { return tensor; }

  snap::Graph &graph() const { return wrapped; }
  snap::Tensor getInTensor(InIndex index) const { return {Opx::getInTensor(index), wrapped}; }
  void setOutTensor(OutIndex index, const snap::Tensor &t) const { Opx::setOutTensor(index, t.getPoplarTensor()); }
  snap::Tensor cloneNcopy(snap::program::Sequence &prog, const snap::Tensor &t, const std::string name = "") const {
    return {Opx::cloneNcopy(prog.getPoplarSequence(), t.getPoplarTensor(), name), wrapped};
  }

private:
  void grow(poplar::program::Sequence &prog) const final {
    snap::program::Sequence sequence(prog);
    grow(sequence);
  }

  mutable snap::Graph wrapped;
};

} // namespace popx
} // namespace popart
