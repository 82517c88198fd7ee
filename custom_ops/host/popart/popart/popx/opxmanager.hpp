#pragma once

#include <functional>
#include <popart/popx/opx.hpp>

namespace popart {
namespace popx {

class OpxManager {
public:
  using OpxFactoryFunc = std::function<std::unique_ptr<Opx>(Op *op, Devicex *devicex)>;
  static std::map<OperatorIdentifier, OpxFactoryFunc> &factories();
};

template <class OPX> class OpxCreator {
public:
  OpxCreator(const OperatorIdentifier &opid) : OpxCreator(std::vector<OperatorIdentifier>{opid}) {}
  OpxCreator(const std::vector<OperatorIdentifier> &opids) {
    for (const auto &opid : opids)
      OpxManager::factories()[opid] = [](Op *op, Devicex *devicex) {
        return std::unique_ptr<Opx>(new OPX(op, devicex));
      };
  }
};

} // namespace popx
} // namespace popart
