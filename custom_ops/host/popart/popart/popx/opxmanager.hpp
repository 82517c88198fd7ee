#pragma once

#include <functional>
#include <map>
#include <memory>
#include <popart/error.hpp>
#include <popart/operatoridentifier.hpp>

namespace popart {

// Only declared, as in PopART, so that a missing #include shows here too.
class Op;

namespace popx {

class Devicex;
class Opx;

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
