"""Today's ONNX and PyTorch models, lowered to the ops that PopART has."""

from ipu.compiler.importer.model import import_onnx
from ipu.compiler.importer.pytorch import import_torch

__all__ = ["import_onnx", "import_torch"]
