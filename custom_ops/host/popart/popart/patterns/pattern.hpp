#pragma once

#include <popart/op.hpp>

namespace popart {

class Pattern {
public:
  virtual ~Pattern() = default;

protected:
  void transferBaseProperties(const Op *, Op *) const {}
};

class PreAliasPattern : public Pattern {
public:
  virtual bool matches(Op *op) const = 0;
  virtual std::vector<const Tensor *> touches(Op *op) const = 0;
  virtual bool apply(Op *op) const = 0;
};

} // namespace popart
