#pragma once

#include <popart/op/varupdate.hpp>

namespace popart {

class SGD0VarUpdateOp : public VarUpdateWithUpdaterOp {
public:
  using VarUpdateWithUpdaterOp::VarUpdateWithUpdaterOp;
};

} // namespace popart
