#pragma once

#include <algorithm>
#include <cassert>
#include <limits>
#include <map>
#include <memory>
#include <popart/attributes.hpp>
#include <popart/operatoridentifier.hpp>
#include <popart/region.hpp>
#include <popart/tensorindex.hpp>
#include <set>

namespace poprithms {
namespace memory {
namespace inplace {
class Proposal {};
} // namespace inplace
} // namespace memory
} // namespace poprithms

namespace popart {

class AliasModel;
class Graph;
class Ir;
class OpSerialiserBase;

enum class GradOpInType { In, Out, GradOut };
enum class ReductionType { Sum, Mean, NoReduction };
enum class ExecutionContext {
  Normal,
  AccumulateOuterFragment,
  WeightsFromHostFragment,
  WeightsToHostFragment,
  OptimizerFromHostFragment,
  Subgraph
};
enum class RecomputeType { Undefined, Checkpoint, Recompute, Recomputed };

using ReplicatedTensorShardingIndices = std::set<std::pair<std::set<InIndex>, std::set<OutIndex>>>;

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
    Settings() = default;
    Settings(Graph &, const std::string &name) : name(name) {}

    std::string name;
    ExecutionContext executionContext = ExecutionContext::Normal;
    // These change memory and speed, and no result.
    std::vector<std::tuple<std::string, float>> inplacePriorityVeto;
    double schedulePriority = 0;
    RecomputeType recomputeType = RecomputeType::Undefined;
  };

  Op(const OperatorIdentifier &opid, const Settings &settings);
  Op(const Op &);
  virtual ~Op();

  virtual std::unique_ptr<Op> clone() const = 0;
  virtual float getSubgraphValue() const = 0;
  virtual void setup();
  virtual view::Regions modifies(InIndex) const;
  virtual bool requiresRandomSeed() const { return false; }

  virtual std::vector<std::unique_ptr<Op>> getGradOps();
  virtual const std::vector<GradInOutMapper> &gradInputInfo() const;
  virtual const std::map<int, int> &gradOutToNonGradIn() const;

  // What PopART asks when it outlines, shards and works in place. The simulator does none of those.
  virtual void appendAttributes(OpSerialiserBase &) const {}
  virtual void appendOutlineAttributes(OpSerialiserBase &) const {}
  virtual view::Regions uses(InIndex) const;
  virtual view::Regions aliases(InIndex, OutIndex) const;
  virtual bool hasSideEffect() const { return false; }
  virtual bool isOutlineable() const { return true; }
  virtual bool isLossOp() const { return false; }
  virtual bool canShard() const { return false; }
  virtual bool canBeReplacedByIdentity() const { return false; }
  virtual ReplicatedTensorShardingIndices getReplicatedTensorShardingIndices() const;
  virtual std::vector<std::tuple<OperatorIdentifier, float>> inplacePriorityDefault() const;
  virtual std::unique_ptr<Op> getInplaceVariant(const OperatorIdentifier &) const;
  virtual void growAliasModel(AliasModel &) const {}
  virtual poprithms::memory::inplace::Proposal mapInplaceProposal(const AliasModel &, OperatorIdentifier) const {
    return {};
  }
  poprithms::memory::inplace::Proposal mapInplaceProposalGate0(const AliasModel &, OperatorIdentifier) const {
    return {};
  }

  bool hasInput(InIndex index) const { return input->hasIndex(index); }
  bool hasOutput(OutIndex index) const { return output->hasIndex(index); }
  int inTensorCount() const { return input->n(); }
  int outTensorCount() const { return output->n(); }
  Tensor *inTensor(InIndex index) const { return input->tensor(index); }
  Tensor *outTensor(OutIndex index) const { return output->tensor(index); }
  TensorId inId(InIndex index) const { return input->id(index); }
  TensorId outId(OutIndex index) const { return output->id(index); }
  const TensorInfo &inInfo(InIndex index) const { return inTensor(index)->info; }
  const Shape &inShape(InIndex index) const { return inInfo(index).shape(); }
  Rank inRank(InIndex index) const { return inInfo(index).rank(); }
  TensorInfo &outInfo(OutIndex index) { return (*output)[index].info; }
  const TensorInfo &outInfo(OutIndex index) const { return outTensor(index)->info; }
  const Shape &outShape(OutIndex index) const { return outInfo(index).shape(); }
  Rank outRank(OutIndex index) const { return outInfo(index).rank(); }

  // For patterns. See graph.hpp.
  Graph &getGraph() const;
  Ir &getIr() const;
  void connectInTensor(InIndex, TensorId);
  void connectOutTensor(OutIndex, TensorId);
  void createAndConnectOutTensor(OutIndex, TensorId);
  void disconnectInTensor(Tensor *);
  void disconnectInTensor(InIndex, Tensor * = nullptr);
  void disconnectOutTensor(Tensor *);
  void disconnectAllInputs();
  void disconnectAllOutputs();

  Settings &getSettings() { return settings; }
  const Settings &getSettings() const { return settings; }
  float getHighSubgraphValue() const { return 1000.0f; }
  float getLowSubgraphValue() const { return 0.1f; }
  const std::string &name() const { return settings.name; }
  const std::string &getName() const { return settings.name; }
  std::string str() const { return opid.domain + "." + opid.type; }
  std::string debugName() const { return str(); }
  template <class T> bool isConvertibleTo() const { return dynamic_cast<const T *>(this) != nullptr; }

  OpId id = 0;
  OperatorIdentifier opid;
  Settings settings;
  std::shared_ptr<TensorIndexMap> input, output;
  Graph *graph_ = nullptr;
};

} // namespace popart
