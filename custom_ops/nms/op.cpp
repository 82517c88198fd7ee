// The PopART ops ai.graphcore.Nms (as in graphcore/NMS) and ai.graphcore.nms (as in Graphcore's Faster R-CNN).
#include "layout.hpp"
#include "nms.hpp"

#include <cfloat>
#include <memory>
#include <popart/error.hpp>
#include <popart/op.hpp>
#include <popart/opmanager.hpp>
#include <popart/opserialiser.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/shapeinference.hpp>
#include <popops/Zero.hpp>
#include <poputil/TileMapping.hpp>
#include <string>
#include <vector>

namespace nms {
namespace {

using popart::Attributes;
using popart::DataType;
using popart::error;
using popart::TensorInfo;

const popart::OperatorIdentifier kDetect = {"ai.graphcore", "Nms", 1};
const popart::OperatorIdentifier kPropose = {"ai.graphcore", "nms", 1};

// Over the whole batch. They are about what one IPU holds, and far above what any detector makes.
constexpr int64_t kMaxScores = 1 << 24, kMaxBoxes = 1 << 22, kMaxDetections = 1 << 20, kMaxImages = 1 << 14;

// PopART's errors format a vector only if popart/util.hpp happens to be included.
std::string text(const popart::Shape &shape) {
  std::string joined;
  for (const auto extent : shape)
    joined += (joined.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + joined + "]";
}

// `useGather` and `inPlace` choose between graphcore/NMS's implementations, so they are accepted and not read.
Params readParams(const popart::OperatorIdentifier &opid, const Attributes &attributes) {
  const bool proposes = opid == kPropose;
  const auto number = [&](const char *key, float fallback) {
    return attributes.getAttribute<Attributes::Float>(key, fallback);
  };
  const int64_t detections = attributes.getAttribute<Attributes::Int>("numDetections", proposes ? 300 : 100);
  const auto flag = [&](const char *key) { return !proposes && attributes.getAttribute<Attributes::Int>(key, 0) != 0; };
  const Params params{number("threshold", 0.5f),
                      proposes ? 0.0f : number("scoreThreshold", -FLT_MAX),
                      proposes ? 0.0f : number("sigma", 0.0f),
                      static_cast<std::size_t>(detections),
                      flag("rotated"),
                      flag("needsArea")};
  if (detections < 0 || detections > kMaxDetections)
    throw error("numDetections is {}; it must be from 0 to {}", detections, kMaxDetections);
  if (!(params.threshold >= 0 && params.threshold <= 1))
    throw error("threshold is {}; an IoU is from 0 to 1", params.threshold);
  if (!(params.sigma >= 0))
    throw error("sigma is {}; it must be positive for soft-NMS, or 0 for none", params.sigma);
  if (params.scoreThreshold != params.scoreThreshold)
    throw error("scoreThreshold is NaN; leave it out to keep every score");
  return params;
}

void checkInputs(bool proposes, const std::vector<TensorInfo> &in, int64_t detections, int64_t coordinates) {
  if (in.size() != 2 && (proposes || in.size() != 3))
    throw error("it takes scores and boxes{}, but has {} inputs", proposes ? "" : " and optionally classes", in.size());
  const TensorInfo &scores = in[0], &boxes = in[1];
  const bool perClass = scores.rank() == 3 && in.size() == 2 && (!proposes || scores.dim(2) == 1);
  if ((scores.rank() != 2 && !perClass) || boxes.shape() != popart::Shape{scores.dim(0), scores.dim(1), coordinates})
    throw error("scores {} and boxes {} do not fit; expected [B, N]{} and [B, N, {}]", text(scores.shape()),
                text(boxes.shape()), proposes || in.size() == 3 ? "" : " or [B, N, C],", coordinates);
  if ((scores.dataType() != DataType::FLOAT && scores.dataType() != DataType::FLOAT16) ||
      boxes.dataType() != scores.dataType())
    throw error("scores are {} and boxes {}; both must be FLOAT or both FLOAT16", scores.dataType(), boxes.dataType());
  if (in.size() == 3 && (in[2].shape() != scores.shape() ||
                         (in[2].dataType() != DataType::INT32 && in[2].dataType() != DataType::UINT32)))
    throw error("classes are {} {}; expected INT32 or UINT32 {}", in[2].dataType(), text(in[2].shape()),
                text(scores.shape()));
  // As doubles, since absurd dimensions would overflow an integer.
  const double batch = scores.dim(0), count = batch * scores.dim(1);
  if (batch > kMaxImages || count > kMaxBoxes || count * (perClass ? scores.dim(2) : 1) > kMaxScores ||
      batch * detections > kMaxDetections)
    throw error("scores {} with numDetections {} are too many. A batch may have {} images, {} boxes, {} scores and {} "
                "detections: split it, or take the top k first",
                text(scores.shape()), detections, kMaxImages, kMaxBoxes, kMaxScores, kMaxDetections);
}

std::vector<TensorInfo> outputInfos(const popart::OperatorIdentifier &opid, const std::vector<TensorInfo> &in,
                                    const Params &params) {
  const auto k = static_cast<int64_t>(params.detections);
  const int64_t coordinates = coordinatesOf(params.rotated);
  checkInputs(opid == kPropose, in, k, coordinates);
  const DataType type = in[0].dataType(), classType = in.size() == 3 ? in[2].dataType() : DataType::INT32;
  const int64_t batch = in[0].dim(0);
  const popart::Shape each{batch, k};
  const TensorInfo indices(DataType::INT32, each), boxes(type, popart::Shape{batch, k, coordinates});
  if (opid == kPropose)
    return {TensorInfo(type, popart::Shape{batch, in[0].dim(1), 1}), boxes, indices};
  return {indices, TensorInfo(type, each), boxes, TensorInfo(classType, each),
          TensorInfo(DataType::INT32, popart::Shape{batch})};
}

class NmsOp : public popart::Op {
public:
  NmsOp(const popart::OperatorIdentifier &id, const Settings &opSettings, const Params &params)
      : Op(id, opSettings), params(params) {}

  std::unique_ptr<Op> clone() const final { return std::make_unique<NmsOp>(*this); }
  float getSubgraphValue() const final { return getHighSubgraphValue(); }

  void setup() final {
    std::vector<TensorInfo> in;
    for (int i = 0; hasInput(i); ++i)
      in.push_back(inInfo(i));
    const auto out = nms::outputInfos(opid, in, params);
    for (std::size_t i = 0; i < out.size(); ++i)
      outInfo(i) = out[i];
  }

  // Without these, outlining would merge two ops that differ only in their attributes.
  void appendOutlineAttributes(popart::OpSerialiserBase &serialiser) const final {
    Op::appendOutlineAttributes(serialiser);
    serialiser.appendAttribute("threshold", params.threshold);
    serialiser.appendAttribute("scoreThreshold", params.scoreThreshold);
    serialiser.appendAttribute("sigma", params.sigma);
    serialiser.appendAttribute("numDetections", static_cast<int64_t>(params.detections));
    serialiser.appendAttribute("rotated", static_cast<int64_t>(params.rotated));
    serialiser.appendAttribute("needsArea", static_cast<int64_t>(params.needsArea));
  }

  Params params;
};

class NmsOpx : public popart::popx::Opx {
public:
  NmsOpx(popart::Op *op, popart::popx::Devicex *devicex) : Opx(op, devicex) { verifyOp<NmsOp>(op); }

  void grow(poplar::program::Sequence &prog) const final {
    if (!graph().hasCodelet("nms::Settle"))
      graph().addCodelets(IPU_CODELETS);
    const auto &op = getOp<NmsOp>();
    const poplar::Tensor &given = getInTensor(0);
    const poplar::Tensor scores = given.rank() == 2 ? given.expand({2}) : given;
    const poplar::Tensor classes = hasInput(2) ? getInTensor(2).reinterpret(poplar::UNSIGNED_INT) : poplar::Tensor();
    const Detections found = suppress(graph(), prog, scores, getInTensor(1), hasInput(2) ? &classes : nullptr,
                                      op.params, getDebugNameAndId("nms"));
    if (op.opid == kPropose)
      return setOutputs({padTo(prog, found.scores, scores.dim(1)).expand({2}), found.boxes, found.indices});
    const poplar::Type classType = hasInput(2) ? getInTensor(2).elementType() : poplar::INT;
    setOutputs({found.indices, found.scores, found.boxes, found.classes.reinterpret(classType), found.counts});
  }

private:
  void setOutputs(const std::vector<poplar::Tensor> &outputs) const {
    for (std::size_t i = 0; i < outputs.size(); ++i)
      setOutTensor(i, outputs[i]);
  }

  // Cuts the rows of `t` to `length`, or pads them with zeros: a variable, since later ops may work in place.
  poplar::Tensor padTo(poplar::program::Sequence &prog, const poplar::Tensor &t, std::size_t length) const {
    if (length <= t.dim(1))
      return t.slice(0, length, 1);
    const auto zeros = graph().addVariable(t.elementType(), {t.dim(0), length - t.dim(1)}, debugContext("padding"));
    poputil::mapTensorLinearly(graph(), zeros);
    popops::zero(graph(), zeros, prog, debugContext("padding"));
    return poplar::concat(t, zeros, 1);
  }
};

popart::OpDefinitions definitions() {
  using Definition = popart::OpDefinition;
  const Definition::DataTypes real = {DataType::FLOAT, DataType::FLOAT16}, index = {DataType::INT32};
  const Definition::DataTypes label = {DataType::INT32, DataType::UINT32};
  const Definition::Attribute any("*");
  const Definition detect(
      {{"scores", real}, {"boxes", real}, {"classes", label}},
      {{"indices", index}, {"scores", real}, {"boxes", real}, {"classes", label}, {"lengths", index}},
      {{"threshold", any},
       {"scoreThreshold", any},
       {"numDetections", any},
       {"sigma", any},
       {"rotated", any},
       {"needsArea", any}});
  const Definition propose({{"scores", real}, {"boxes", real}}, {{"scores", real}, {"boxes", real}, {"keep", index}},
                           {{"threshold", any}, {"numDetections", any}});
  return {{kDetect, detect}, {kPropose, propose}};
}

// Gives popart.Builder the output shapes.
popart::ShapeInferenceFunction inference(const popart::OperatorIdentifier &opid) {
  return [opid](popart::ShapeInferenceContext &context) {
    std::vector<TensorInfo> in;
    for (int i = 0; i < context.getNumInputs(); ++i)
      in.push_back(context.inInfo(i));
    const auto out = outputInfos(opid, in, readParams(opid, context.getAttributes()));
    for (std::size_t i = 0; i < out.size(); ++i)
      context.outInfo(i) = out[i];
  };
}

std::unique_ptr<popart::Op> create(const popart::OpCreatorInfo &info) {
  return std::make_unique<NmsOp>(info.opid, info.settings, readParams(info.opid, info.attributes));
}

const popart::OpCreator<NmsOp> opCreator(definitions(), popart::OpManager::OpFactoryFunc(create), true);
const popart::popx::OpxCreator<NmsOpx> opxCreator(std::vector<popart::OperatorIdentifier>{kDetect, kPropose});
const popart::RegisterShapeInferenceFunction detectShapes(kDetect, inference(kDetect));
const popart::RegisterShapeInferenceFunction proposeShapes(kPropose, inference(kPropose));

} // namespace
} // namespace nms
