"""The lowering rules, by family. Importing this package fills the registry."""

from __future__ import annotations

from ipu.compiler.importer.problems import BOUNDED, Refusal
from ipu.compiler.importer.reading import SourceNode
from ipu.compiler.importer.rules import (  # noqa: F401
    attention,
    control,
    detection,
    elementwise,
    indexing,
    linear,
    norms,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    windows,
)

_DATA_DEPENDENT = {
    "NonZero": "Or replace the mask's selection with Where, or take a fixed number of items with TopK.",
    "Unique": "Or cut the model before it, and finish on the host.",
}


def refusal(node: SourceNode) -> Refusal:
    """Why a node with no rule is refused."""
    if node.domain == "com.microsoft":
        return Refusal("it is ONNX Runtime's own op", "Use the model as it was before ONNX Runtime optimised it.")
    if node.domain:
        return Refusal(
            "neither PopART nor a loaded library has this op",
            "If it is your custom op, call ipu.custom_ops.load(folder) first.",
        )
    if node.op in _DATA_DEPENDENT:
        return Refusal("the shape of its result depends on the data", f"{BOUNDED} {_DATA_DEPENDENT[node.op]}")
    return Refusal("PopART lacks this op, and no rule lowers it", "Write it with other ops, or as a custom op.")
