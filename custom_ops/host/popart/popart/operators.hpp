#pragma once

#include <popart/operatoridentifier.hpp>

namespace popart {
namespace Onnx {

// Those that have a class in op/, at opset 11.
namespace Operators {
const OperatorIdentifier Add_7(Domain::ai_onnx, "Add", 7);
const OperatorIdentifier Clip_6(Domain::ai_onnx, "Clip", 6);
const OperatorIdentifier Clip_11(Domain::ai_onnx, "Clip", 11);
const OperatorIdentifier Dropout_10(Domain::ai_onnx, "Dropout", 10);
const OperatorIdentifier Gather_11(Domain::ai_onnx, "Gather", 11);
const OperatorIdentifier Identity_1(Domain::ai_onnx, "Identity", 1);
const OperatorIdentifier MatMul_9(Domain::ai_onnx, "MatMul", 9);
const OperatorIdentifier Reshape_5(Domain::ai_onnx, "Reshape", 5);
} // namespace Operators

} // namespace Onnx
} // namespace popart
