"""For torch modules: writing trained weights back, masks, and NMS with the arguments of `bF.nms` and `bF.batched_nms`.

The same NMS call runs the op's C++ program on the CPU, becomes an `ai.graphcore.Nms` node when the module is exported
to ONNX, and becomes `poptorch.custom_op` when PopTorch compiles it.
"""

from __future__ import annotations

import math
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, NamedTuple, Sequence
from unittest import mock

import numpy as np

from ipu import custom_ops, sdk
from ipu.errors import DataError, ShapeError, import_extra
from ipu.ir.names import resolve

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["Detections", "batched_nms", "load_weights", "nms", "roi_masks"]

_DOMAIN, _OP = "ai.graphcore", "Nms"
_SCHEMA_ORDER = ("threshold", "numDetections", "sigma", "scoreThreshold", "rotated")
_ATTRIBUTE_KINDS = {int: "i", bool: "i", float: "f", str: "s"}  # as torch's tracing exporter spells them


def load_weights(module: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Copy `session.weights()` into the module that the graph was imported from. If any does not fit, none is copied.

    A parameter that is not among them keeps its value. A variable that was added to the graph is left out with a
    warning.
    """
    module = getattr(module, "_orig_mod", module)  # from torch.compile
    held = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    pairs = {name: held[resolve(name, held)] for name in weights if resolve(name, held) in held}
    strangers = [name for name in weights if name not in pairs]
    listed = ", ".join(map(repr, strangers[:5])) + (f" and {len(strangers) - 5} more" if len(strangers) > 5 else "")
    if strangers and not pairs:
        raise DataError(
            f"{type(module).__name__} has none of these weights: {listed}. Give the module that was imported."
        )
    values = {name: torch.tensor(np.asarray(weights[name]), device="cpu") for name in pairs}
    for name, tensor in pairs.items():
        if tensor.is_meta or values[name].shape != tensor.shape:
            own = "is on the meta device" if tensor.is_meta else f"has {list(tensor.shape)}"
            raise DataError(f"The weight {name!r} has the shape {list(values[name].shape)}, but the module's {own}.")
    if strangers:
        warnings.warn(f"{type(module).__name__} has no {listed}, so that is not loaded.", stacklevel=2)
    with torch.no_grad():
        for name, tensor in pairs.items():
            tensor.copy_(values[name])


@contextmanager
def roi_masks(*, warns: bool = False) -> Iterator[None]:
    """In the block, torchvision's detectors leave each mask at the size of its RoI, for `ipu.data.paste_masks`.

    Pasted, a hundred masks of a photograph take half of an IPU's memory.
    """

    def unpasted(masks: Any, *others: Any) -> Any:
        if warns:
            warnings.warn("Masks stay at the size of their RoI. ipu.data.paste_masks pastes them.", stacklevel=1)
        return masks

    transform = sys.modules.get("torchvision.models.detection.transform")
    with mock.patch.object(transform, "paste_masks_in_image", unpasted) if transform else nullcontext():
        yield


class Detections(NamedTuple):
    """The kept boxes, best first. Rows past `count` are padding: index -1, score and box 0, class 2**31 - 1."""

    indices: torch.Tensor
    scores: torch.Tensor
    boxes: torch.Tensor
    classes: torch.Tensor
    count: torch.Tensor  # type: ignore[assignment]


def batched_nms(
    scores: torch.Tensor,
    boxes: torch.Tensor,
    classes: torch.Tensor | None = None,
    *,
    threshold: float = 0.5,
    max_detections: int = 100,
    score_threshold: float | None = None,
    sigma: float = 0.0,
    rotated: bool = False,
) -> Detections:
    """`bF.batched_nms` on torch tensors: scores [B, N] or [B, N, C], boxes [B, N, 4] and integer classes [B, N].

    With `rotated`, boxes are [B, N, 5] as (x, y, length, width, heading).
    """
    inputs = _with_batch("batched_nms", scores, boxes, classes, width=5 if rotated else 4)
    if not 0 <= threshold <= 1 or not sigma >= 0 or max_detections < 1 or math.isnan(score_threshold or 0):
        raise ShapeError(
            "batched_nms: needs a threshold from 0 to 1, a sigma of 0 or more, room for a detection and a score "
            f"threshold that is a number, not {threshold}, {sigma}, {max_detections} and {score_threshold}"
        )
    if classes is not None and classes.is_floating_point():
        raise ShapeError(f"batched_nms: the classes must be integers, not {classes.dtype}")
    real = torch.float16 if scores.dtype == boxes.dtype == torch.float16 else torch.float32
    inputs = [x.detach().to(dtype) for x, dtype in zip(inputs, (real, real, torch.int32))]
    attributes = {"threshold": float(threshold), "numDetections": int(max_detections), "sigma": float(sigma)}
    if score_threshold is not None:
        attributes["scoreThreshold"] = float(score_threshold)
    if rotated:
        attributes["rotated"] = 1
    return Detections(*_call(inputs, attributes, _outputs(inputs[1], int(max_detections))))


def nms(
    input_scores: torch.Tensor,
    input_boxes: torch.Tensor,
    threshold: float = 0.7,
    numDetections: int = 300,
    score_threshold: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`bF.nms` on torch tensors: (boxes [B,K,4], keep [B,K], num_valids [B]). Boxes without area are dropped."""
    scores, boxes = _with_batch("nms", input_scores, input_boxes, per_class=False)
    # Compared side by side, because the product could underflow. The op never keeps a NaN score.
    x1, y1, x2, y2 = boxes.unbind(2)
    has_area = ((x2 > x1) & (y2 > y1)) | ((x2 < x1) & (y2 < y1))
    scores = (scores if scores.is_floating_point() else scores.float()).masked_fill(~has_area, math.nan)
    kept = batched_nms(
        scores, boxes, threshold=threshold, max_detections=numDetections, score_threshold=score_threshold
    )
    return kept.boxes, kept.indices, kept.count


def fixed_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape in plain numbers. A trace warns of that, but an IPU's shapes are fixed anyway."""
    if not torch.jit.is_tracing():
        return tuple(tensor.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return tuple(map(int, tensor.shape))


def _with_batch(
    name: str, scores: Any, boxes: Any, classes: Any = None, per_class: bool = True, width: int = 4
) -> list[torch.Tensor]:
    given = [scores, boxes] if classes is None else [scores, boxes, classes]
    if not all(isinstance(x, torch.Tensor) for x in given):
        raise ShapeError(f"{name}: needs torch tensors; got {', '.join(type(x).__name__ for x in given)}")
    inputs = [x[None] for x in given] if boxes.dim() == 2 else given
    first, second, *rest = map(fixed_shape, inputs)
    ranks = (2, 3) if per_class and not rest else (2,)
    if len(first) not in ranks or second != (*first[:2], width) or rest not in ([], [first]):
        shapes = ", ".join(str(list(fixed_shape(x))) for x in given)
        hint = ", or rotated=True" if per_class and width == 4 and second[-1:] == (5,) else ""
        raise ShapeError(f"{name}: needs scores [B,N] and then boxes [B,N,{width}]{hint}; got {shapes}")
    return inputs


def _call(inputs: list[torch.Tensor], attributes: dict[str, Any], outputs: list[tuple]) -> Sequence[torch.Tensor]:
    """Add the op to whatever is recording the module, or else run it."""
    poptorch = sys.modules.get("poptorch")
    if poptorch and poptorch.isRunningOnIpu():
        if sdk.enabled() and poptorch.__name__ == "poptorch":  # and so not the simulator's
            custom_ops.build(sdk=True).load()
        examples = [torch.zeros(shape, dtype=dtype, device=inputs[0].device) for shape, dtype in outputs]
        return poptorch.custom_op(inputs, _OP, _DOMAIN, 1, example_outputs=examples, attributes=attributes)
    if torch.jit.is_tracing():
        return traced_node(_DOMAIN, _OP, attributes, inputs, lambda *tensors: _run(tensors, attributes))
    if torch.onnx.is_in_onnx_export():
        shapes, dtypes = zip(*outputs)
        return torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{_OP}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
        )
    return torch.ops.ipu.nms(inputs, *map(attributes.get, _SCHEMA_ORDER))


def _register() -> object:
    """As an op of torch's own, NMS passes whole through torch.export and the self-check, while the result is kept."""

    def run(inputs: Sequence[torch.Tensor], *values: Any) -> list[torch.Tensor]:
        return _run(inputs, {name: value for name, value in zip(_SCHEMA_ORDER, values) if value is not None})

    def shapes(inputs: Sequence[torch.Tensor], threshold: float, count: int, *others: Any) -> list[torch.Tensor]:
        return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in _outputs(inputs[1], count)]

    schema = "(Tensor[] inputs, float threshold, int count, float sigma, float? least, int? rotated=None) -> Tensor[]"
    if hasattr(torch.library, "custom_op"):
        return torch.library.custom_op("ipu::nms", run, mutates_args=(), schema=schema).register_fake(shapes)
    library = torch.library.Library("ipu", "DEF")  # before torch 2.4
    library.define(f"nms{schema}")
    library.impl("nms", run, "CPU")
    library.impl("nms", shapes, "Meta")
    return library


def _outputs(boxes: torch.Tensor, count: int) -> list[tuple]:
    batch, _, width = fixed_shape(boxes)
    rows, real = (batch, count), boxes.dtype
    return [(rows, torch.int32), (rows, real), ((*rows, width), real), (rows, torch.int32), (rows[:1], torch.int32)]


def _run(inputs: Sequence[torch.Tensor], attributes: Mapping[str, Any]) -> list[torch.Tensor]:
    arrays = [tensor.cpu().numpy() for tensor in inputs]
    program = _program(tuple(attributes.items()), tuple((array.shape, array.dtype) for array in arrays))
    return [torch.from_numpy(array).to(inputs[0].device) for array in program.run(arrays)]


@lru_cache(maxsize=8)
def _program(attributes: tuple, inputs: tuple) -> custom_ops.HostOp:
    return custom_ops.HostOp(_DOMAIN, _OP, dict(attributes), inputs)


def traced_node(
    domain: str,
    op: str,
    attributes: Mapping[str, Any],
    inputs: Sequence[torch.Tensor],
    compute: Callable[..., Sequence[torch.Tensor]],
    *,
    only_shapes: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`compute(*inputs)`, which torch's tracing exporter writes as a single node.

    With `only_shapes`, the values that it gives are not the op's.
    """
    types: list[Any] = []

    class Node(torch.autograd.Function):  # type: ignore[misc]
        stands_for = f"{domain}.{op}" if only_shapes else ""

        @staticmethod
        def forward(context: Any, *tensors: torch.Tensor) -> Any:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", torch.jit.TracerWarning)
                results = tuple(compute(*tensors))
            types[:] = map(torch._C.TensorType.create_from_tensor, results)
            return results if len(results) > 1 else results[0]  # torch 2.0 cannot export a tuple of one

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            kinds = {k: type(v[0] if isinstance(v, (list, tuple)) else v) for k, v in attributes.items()}
            typed = {f"{key}_{_ATTRIBUTE_KINDS.get(kinds[key], 'f')}": value for key, value in attributes.items()}
            results = graph.op(f"{domain}::{op}", *values, outputs=len(types), **typed)
            for result, known in zip(results if len(types) > 1 else [results], types):
                result.setType(known)
            return results

    results = Node.apply(*inputs)
    return results if len(types) > 1 else (results,)


_registration = _register()
