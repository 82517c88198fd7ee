#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class VarUpdateOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  static InIndex getVarToUpdateInIndex() { return 0; }
  static OutIndex getUpdatedVarOutIndex() { return 0; }
};

class VarUpdateWithUpdaterOp : public VarUpdateOp {
public:
  using VarUpdateOp::VarUpdateOp;
  static InIndex getUpdaterInIndex() { return 1; }
};

} // namespace popart
