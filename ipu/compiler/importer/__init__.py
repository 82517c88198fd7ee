"""Today's ONNX and PyTorch models, lowered to the ops that PopART has."""

from ipu.compiler.importer.model import import_onnx
from ipu.compiler.importer.pytorch import import_torch
from ipu.compiler.importer.pytorch import zeros_like_shapes as zeros_like_shapes

__all__ = ["import_onnx", "import_torch"]
