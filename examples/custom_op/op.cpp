#include <algorithm>
#include <popart/op.hpp>
#include <popart/opmanager.hpp>
#include <popart/opserialiser.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <poplar/Graph.hpp>
#include <poputil/VertexTemplates.hpp>

namespace {

const popart::OperatorIdentifier id = {"com.example", "BoxArea", 1};

// The Op says what comes out.
class BoxAreaOp : public popart::Op {
public:
  explicit BoxAreaOp(const popart::OpCreatorInfo &info)
      : Op(info.opid, info.settings), offset(info.attributes.getAttribute<popart::Attributes::Float>("offset", 0.0f)) {}

  void setup() override {
    if (inRank(0) != 2 || inInfo(0).dim(1) != 4)
      throw popart::error("boxes must have shape [N, 4]");
    outInfo(0) = {popart::DataType::FLOAT, popart::Shape{inInfo(0).dim(0)}};
  }
  // PopART merges ops whose listed attributes are equal, so list them all.
  void appendOutlineAttributes(popart::OpSerialiserBase &serialiser) const override {
    Op::appendOutlineAttributes(serialiser);
    serialiser.appendAttribute("offset", offset);
  }
  std::unique_ptr<Op> clone() const override { return std::make_unique<BoxAreaOp>(*this); }
  float getSubgraphValue() const override { return getLowSubgraphValue(); }

  float offset;
};

// The Opx builds the Poplar program: here, an equal share of the boxes for each worker of each tile.
class BoxAreaOpx : public popart::popx::Opx {
public:
  BoxAreaOpx(popart::Op *op, popart::popx::Devicex *devicex) : Opx(op, devicex) { verifyOp<BoxAreaOp>(op, id); }

  void grow(poplar::program::Sequence &prog) const override {
    graph().addCodelets(IPU_CODELETS);
    const poplar::Tensor &boxes = getInTensor(0);
    const std::size_t count = boxes.dim(0), tiles = graph().getTarget().getNumTiles();
    const std::size_t share = count / (tiles * graph().getTarget().getNumWorkerContexts()) + 1;
    const auto areas = graph().addVariable(poplar::FLOAT, {count}, debugContext("areas"));
    const auto computeSet = graph().addComputeSet(debugContext("boxArea"));
    for (std::size_t begin = 0; begin < count; begin += share) {
      const poplar::Interval own(begin, std::min(count, begin + share));
      const unsigned tile = begin / share % tiles;
      const auto vertex = graph().addVertex(computeSet, poputil::templateVertex("BoxArea", boxes.elementType()),
                                            {{"boxes", boxes.slice(own).flatten()}, {"areas", areas.slice(own)}});
      graph().setInitialValue(vertex["offset"], getOp<BoxAreaOp>().offset);
      graph().setPerfEstimate(vertex, 10 + 12 * own.size());
      graph().setTileMapping(vertex, tile);
      graph().setTileMapping(areas.slice(own), tile);
    }
    prog.add(poplar::program::Execute(computeSet));
    setOutTensor(0, areas);
  }
};

std::unique_ptr<popart::Op> create(const popart::OpCreatorInfo &info) { return std::make_unique<BoxAreaOp>(info); }

const popart::OpCreator<BoxAreaOp> opCreator(popart::OpDefinitions({{id, popart::OpDefinition()}}), create, true);
const popart::popx::OpxCreator<BoxAreaOpx> opxCreator(id);

} // namespace
