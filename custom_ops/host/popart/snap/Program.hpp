#pragma once

#include <poplar/Program.hpp>
#include <snap/Tensor.hpp>

namespace snap {
namespace program {

class Sequence {
public:
  explicit Sequence(poplar::program::Sequence &sequence) : sequence(sequence) {}
  poplar::program::Sequence &getPoplarSequence() { return sequence; }
  void add(const poplar::program::Program &p) { sequence.add(p); }

private:
  poplar::program::Sequence &sequence;
};

struct Copy : poplar::program::Copy {
  Copy(const Tensor &src, const Tensor &dst, bool dontOutline = false, const poplar::DebugContext &debugContext = {})
      : poplar::program::Copy(src.getPoplarTensor(), dst.getPoplarTensor(), dontOutline, debugContext) {}
};

} // namespace program
} // namespace snap
