#pragma once

#include <map>
#include <memory>
#include <popart/attributes.hpp>
#include <popart/operatoridentifier.hpp>
#include <popart/tensorinfo.hpp>

namespace popart {

class OpSerialiserBase;

enum class GradOpInType { In, Out, GradOut };

class GradInOutMapper {
public:
  GradInOutMapper(InIndex iGrad, int iNonGrad, GradOpInType type) : iGrad(iGrad), iNonGrad(iNonGrad), type(type) {}
  InIndex iGrad;
  int iNonGrad;
  GradOpInType type;
};

class Op {
public:
  struct Settings {
    std::string name;
  };

  Op(const OperatorIdentifier &opid, const Settings &settings) : opid(opid), settings(settings) {}
  Op(const Op &) = default;
  virtual ~Op() = default;

  virtual std::unique_ptr<Op> clone() const = 0;
  virtual float getSubgraphValue() const = 0;
  virtual void setup();
  virtual view::Regions modifies(InIndex) const;
  virtual view::Regions aliases(InIndex, OutIndex) const;
  virtual void appendAttributes(OpSerialiserBase &) const {}
  virtual void appendOutlineAttributes(OpSerialiserBase &) const {}
  virtual bool requiresRandomSeed() const { return false; }

  // Declared so that an op with a gradient compiles. The stand-in runs forward ops only.
  virtual std::vector<std::unique_ptr<Op>> getGradOps() { return {}; }
  virtual const std::vector<GradInOutMapper> &gradInputInfo() const;
  virtual const std::map<int, int> &gradOutToNonGradIn() const;

  bool hasInput(InIndex index) const { return index >= 0 && index < inTensorCount(); }
  int inTensorCount() const { return inputInfos.size(); }
  const TensorInfo &inInfo(InIndex index) const;
  const Shape &inShape(InIndex index) const { return inInfo(index).shape(); }
  Rank inRank(InIndex index) const { return inInfo(index).rank(); }
  TensorInfo &outInfo(OutIndex index) { return outputInfos[index]; }
  const TensorInfo &outInfo(OutIndex index) const;
  const Shape &outShape(OutIndex index) const { return outInfo(index).shape(); }
  const Settings &getSettings() const { return settings; }
  float getHighSubgraphValue() const { return 1000.0f; }
  float getLowSubgraphValue() const { return 0.1f; }
  std::string str() const { return opid.domain + "." + opid.type; }
  std::string debugName() const { return str(); }
  template <class T> bool isConvertibleTo() const { return dynamic_cast<const T *>(this) != nullptr; }

  OperatorIdentifier opid;
  Settings settings;
  std::vector<TensorInfo> inputInfos;
  std::map<OutIndex, TensorInfo> outputInfos;
};

} // namespace popart
