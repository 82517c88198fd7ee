// The simulator never makes an op work in place, so nothing that describes aliases is called.
#pragma once

#include <popart/op.hpp>

namespace popart {

class AliasModel {
public:
  void insertUnaryModifier0(const Op &) {}
  void insertUnaryModifier(const Op &, InIndex) {}
  void insertBinaryModifier(const Op &) {}
};

} // namespace popart
