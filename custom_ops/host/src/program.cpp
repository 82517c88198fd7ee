// poplar::program: each class records a Node for the engine to lower.
#include "model.hpp"

#include <cstdio>

namespace ipu_host {
namespace {

std::shared_ptr<Node> makeNode(Node::Kind kind, const poplar::DebugContext &debugContext,
                               std::vector<poplar::program::Program> children = {},
                               std::vector<poplar::Tensor> tensors = {}) {
  return std::make_shared<Node>(Node{kind, debugContext.getPathName(), std::move(children), std::move(tensors)});
}

const poplar::Tensor &checkedPredicate(const poplar::Tensor &t) {
  if (t.rank() != 0)
    fail("a predicate must be a scalar, but tensor '", t.view().name(), "' has shape ", shapeText(t.shape()));
  return t;
}

} // namespace

poplar::program::Program libraryProgram(const std::string &name, LibraryCall call) {
  const auto node = makeNode(Node::Kind::Library, name);
  node->call = std::move(call);
  return {node};
}

} // namespace ipu_host

namespace poplar {
namespace program {

using ipu_host::checkedPredicate;
using ipu_host::makeNode;
using Kind = ipu_host::Node::Kind;

Sequence::Sequence(const DebugContext &debugContext) : Program{makeNode(Kind::Sequence, debugContext)} {}

Sequence::Sequence(std::initializer_list<Program> programs, const DebugContext &debugContext)
    : Program{makeNode(Kind::Sequence, debugContext, programs)} {}

void Sequence::add(const Program &p) {
  const Program added = p; // Shares the node if `p` is this sequence, which then gets a new one.
  if (node.use_count() > 1)
    node = std::make_shared<ipu_host::Node>(*node);
  node->children.push_back(added);
}

Execute::Execute(ComputeSet cs, const DebugContext &debugContext) : Program{makeNode(Kind::Execute, debugContext)} {
  if (!cs.set)
    ipu_host::fail("Execute is given a compute set that did not come from addComputeSet");
  node->set = cs.set;
}

Copy::Copy(Tensor src, Tensor dst, bool, const DebugContext &debugContext)
    : Program{makeNode(Kind::Copy, debugContext, {}, {src, dst})} {
  node->name = "Copy from '" + src.view().name() + "' to '" + dst.view().name() + "'";
  if (src.numElements() != dst.numElements() || src.elementType() != dst.elementType())
    ipu_host::fail(node->name, ": ", src.elementType(), ' ', ipu_host::shapeText(src.shape()), " does not match ",
                   dst.elementType(), ' ', ipu_host::shapeText(dst.shape()));
}

Repeat::Repeat(unsigned count, const Program &prog, const DebugContext &debugContext)
    : Program{makeNode(Kind::Repeat, debugContext, {prog})} {
  node->count = count;
}

RepeatWhileTrue::RepeatWhileTrue(const Program &cond, Tensor predicate, const Program &body,
                                 const DebugContext &debugContext)
    : Program{makeNode(Kind::While, debugContext, {cond, body}, {checkedPredicate(predicate)})} {}

If::If(Tensor predicate, const Program &trueBody, const Program &falseBody, const DebugContext &debugContext)
    : Program{makeNode(Kind::If, debugContext, {trueBody, falseBody}, {checkedPredicate(predicate)})} {}

PrintTensor::PrintTensor(StringRef title, Tensor t, const DebugContext &) {
  const auto print = [title = std::string(title), t](const auto &reads, const auto &) {
    std::fprintf(stderr, "%s: {", title.c_str());
    for (std::size_t i = 0, width = ipu_host::bytesOf(t.elementType()); i < t.numElements(); ++i)
      std::fprintf(stderr, i ? ",%.9g" : "%.9g", ipu_host::loadNumber(t.elementType(), reads[0] + i * width));
    std::fputs("}\n", stderr);
  };
  node = ipu_host::libraryProgram("PrintTensor", {{t}, {}, print, {}, 0}).node;
}

WriteUndef::WriteUndef(Tensor t, const DebugContext &debugContext)
    : Program{makeNode(Kind::Undefine, debugContext, {}, {t})} {}

} // namespace program
} // namespace poplar
