#pragma once

#include <initializer_list>
#include <memory>
#include <poplar/DebugContext.hpp>
#include <poplar/GraphElements.hpp>
#include <poplar/Tensor.hpp>

namespace ipu_host {
struct Node;
}

namespace poplar {
namespace program {

// Programs are values: adding to a Sequence does not change the copies already made of it.
class Program {
public:
  std::shared_ptr<ipu_host::Node> node;
};

class Sequence : public Program {
public:
  Sequence(const DebugContext &debugContext = {});
  Sequence(std::initializer_list<Program> programs, const DebugContext &debugContext = {});
  void add(const Program &p);
};

class Execute : public Program {
public:
  explicit Execute(ComputeSet cs, const DebugContext &debugContext = {});
};

class Copy : public Program {
public:
  Copy(Tensor src, Tensor dst, bool dontOutline = false, const DebugContext &debugContext = {});
};

class Repeat : public Program {
public:
  Repeat(unsigned count, const Program &prog, const DebugContext &debugContext = {});
};

// Runs `cond`, then `body` and `cond` again for as long as `predicate` is not zero.
class RepeatWhileTrue : public Program {
public:
  RepeatWhileTrue(const Program &cond, Tensor predicate, const Program &body, const DebugContext &debugContext = {});
};

class If : public Program {
public:
  If(Tensor predicate, const Program &trueBody, const Program &falseBody, const DebugContext &debugContext = {});
};

// Writes the elements to stderr.
class PrintTensor : public Program {
public:
  PrintTensor(StringRef title, Tensor t, const DebugContext &debugContext = {});
};

// Declares that the contents of `t` are dead, so that Poplar can reuse its memory up to here.
class WriteUndef : public Program {
public:
  WriteUndef(Tensor t, const DebugContext &debugContext = {});
};

} // namespace program
} // namespace poplar
