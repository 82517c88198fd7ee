"""Connectionist temporal classification: the loss, and the beam search that decodes. NumPy runs both."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

import numpy as np
import onnx

from ipu.builder.ops import elementwise as F
from ipu.builder.opsets import ReductionType, method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import DETACH
from ipu.builder.records.simulation import Machine
from ipu.builder.tensor import Tensor, emit_many
from ipu.ir.dtypes import INT32, Info, onnx_code
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import require
from ipu.ir.record import Lacking, define

_UINT32 = np.dtype(np.uint32)
_FAMILY: dict[str, Any] = {
    "cost": costs.exchanging(),
    "range": ranges.unknown,
    "simulate": Lacking("NumPy runs it"),
    "floats_only": True,
}


def _check_scores(node: Node, scores: Info) -> None:
    require(len(scores.shape) == 3, "needs log-probabilities [time, batch, classes]")
    require(0 <= node.attrs.get("blank", 0) < scores.shape[2], f"blank must be one of the {scores.shape[2]} classes")


def _check_within(node: Node, what: str, values: np.ndarray, last: int) -> None:
    if values.size and not 0 <= values.min() <= values.max() <= last:
        raise IndexError(f"{node} was given {what} outside 0 to {last}")


def _loss_shape(node: Node, scores: Info, targets: Info, *lengths: Info) -> list[Info]:
    """The second result is the gradient of each sample's loss."""
    _check_scores(node, scores)
    batch, code = scores.shape[1:2], node.attrs.get("outDataType")
    require(len(targets.shape) == 2 and targets.shape[:1] == batch, "needs targets [batch, length]")
    require([x.shape for x in lengths] == [batch] * 2, "needs an input length and a target length for each sample")
    require({x.dtype for x in (targets, *lengths)} <= {INT32, _UINT32}, "targets and lengths must be int32 or uint32")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if code else scores.dtype
    require(dtype.kind == "f", f"outDataType must be a float, not {dtype}")
    return [Info(batch if node.attrs.get("reduction") == "None" else (), dtype), Info(scores.shape, dtype)]


def _arrivals(scores: np.ndarray, states: np.ndarray) -> np.ndarray:
    """[time, state]: the log-probability of the paths that come to a state, before its own score."""
    found = np.full(scores.shape, -np.inf)
    found[0, :2] = 0
    skips = np.where(states[2:] != states[:-2], 0, -np.inf)
    for time in range(1, len(scores)):
        before = found[time] = found[time - 1] + scores[time - 1]
        found[time, 1:] = np.logaddexp(before[1:], before[:-1])
        found[time, 2:] = np.logaddexp(found[time, 2:], before[:-2] + skips)
    return found


def _sample_loss(scores: np.ndarray, target: np.ndarray, blank: int, gradient: np.ndarray) -> float:
    """Adds its gradient to `gradient`."""
    if not len(scores):
        return np.inf if len(target) else 0.0
    states = np.full(2 * len(target) + 1, blank)
    states[1::2] = target
    own = scores[:, states].astype(np.float64)
    paths = _arrivals(own, states) + own + _arrivals(own[::-1, ::-1], states[::-1])[::-1, ::-1]
    total = np.logaddexp.reduce(paths[0])
    np.subtract.at(gradient[: len(scores)].T, states, np.exp(paths - total).T)
    return -total


def _run_loss(node: Node, machine: Machine) -> Any:
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        scores, targets, times, lengths = inputs
        _check_within(node, "an input length", times, len(scores))
        _check_within(node, "a target length", lengths, targets.shape[1])
        losses, gradient = np.zeros(len(targets)), np.zeros(scores.shape)
        for i, (time, length) in enumerate(zip(times, lengths)):
            _check_within(node, "a target", targets[i, :length], scores.shape[2] - 1)
            with np.errstate(invalid="ignore"):
                losses[i] = _sample_loss(
                    scores[:time, i], targets[i, :length], node.attrs.get("blank", 0), gradient[:, i]
                )
            if losses[i] == np.inf and node.attrs.get("zeroInfinity"):
                losses[i] = gradient[:, i] = 0
        reduction = node.attrs.get("reduction", "Mean")
        loss = {"None": losses, "Sum": losses.sum(), "Mean": np.mean(losses / np.maximum(lengths, 1))}[reduction]
        return [machine.overflows.rounded(np.asarray(x), node.outputs[0].info.dtype, node) for x in (loss, gradient)]

    return run


def _loss_gradient(node: Node, dy: Tensor, y: Tensor, scores: Tensor, *rest: Tensor) -> Tensor:
    each = emit_many("Ctc", [scores, *rest], 2, GRAPHCORE, **node.own_attrs)[1]
    weight = F.cast(dy, "float32")
    if node.attrs.get("reduction", "Mean") == "Mean":
        weight = weight / (F.maximum(F.cast(rest[2], "float32"), 1) * scores.shape[1])
    return F.cast(F.cast(each, "float32") * weight.reshape(-1, 1), scores.dtype)


def _number_the_type(given: dict[str, Any]) -> None:
    given["outDataType"] = 0 if given["outDataType"] == "UNDEFINED" else onnx_code(given["outDataType"])


_LOSS: dict[str, Any] = {"reduction": ReductionType.Mean, "blank": 0, "outDataType": "UNDEFINED", "zeroInfinity": False}
define(
    GRAPHCORE,
    "Ctc",
    shape=_loss_shape,
    gradient=_loss_gradient,
    host=_run_loss,
    methods={"ctcloss": method(arrange=_number_the_type, **_LOSS)},
    **_FAMILY,
)


def _search_shape(node: Node, scores: Info, lengths: Info) -> list[Info]:
    _check_scores(node, scores)
    time, batch, _ = scores.shape
    require(lengths == Info((batch,), _UINT32), f"the lengths must be uint32[{batch}]")
    paths = (batch, node.attrs.get("top_paths", 1))
    require(0 < paths[1] <= node.attrs.get("beam_width", 100), "top_paths must be from 1 to beam_width")
    return [Info(paths, scores.dtype), Info(paths, _UINT32), Info((*paths, time), _UINT32)]


def _search(scores: np.ndarray, blank: int, width: int) -> list[tuple[tuple[int, ...], float]]:
    """The best labellings and their log-probabilities. Each is kept as those of ending in a blank, and not."""
    beam: dict[tuple[int, ...], Any] = {(): (0.0, -np.inf)}
    for row in scores.astype(np.float64):
        found: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [-np.inf, -np.inf])
        for labels, (closed, open_) in beam.items():
            longer = row + np.logaddexp(closed, open_)
            found[labels][0] = longer[blank]
            steps = {}
            if labels:
                longer[labels[-1]] = row[labels[-1]] + closed
                steps[labels] = row[labels[-1]] + open_
            # A new labelling that is not among this one's best cannot enter the beam.
            known = [other[-1] for other in beam if other and other[:-1] == labels]
            best = np.argsort(-longer, kind="stable")[: width + 1].tolist()
            steps.update({(*labels, label): longer[label] for label in (*best, *known) if label != blank})
            for reached, score in steps.items():
                found[reached][1] = np.logaddexp(found[reached][1], score)
        beam = dict(sorted(found.items(), key=lambda item: -np.logaddexp.reduce(item[1]))[:width])
    return [(labels, np.logaddexp(*ends)) for labels, ends in beam.items()]


def _run_search(node: Node, machine: Machine) -> Any:
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        scores, times = inputs
        _check_within(node, "a length", times, len(scores))
        totals, lengths, decoded = (np.zeros(*info) for info in _search_shape(node, *map(Info.of, inputs)))
        totals[:] = -np.inf
        for i, time in enumerate(times):
            best = _search(scores[:time, i], node.attrs.get("blank", 0), node.attrs.get("beam_width", 100))
            for rank, (labels, total) in enumerate(best[: totals.shape[1]]):
                totals[i, rank], lengths[i, rank], decoded[i, rank, : len(labels)] = total, len(labels), labels
        return [totals, lengths, decoded]

    return run


define(
    GRAPHCORE,
    "CtcBeamSearchDecoder",
    shape=_search_shape,
    gradient=DETACH,
    host=_run_search,
    methods={"ctcbeamsearchdecoder": method(outputs=3, blank=0, beam_width=100, top_paths=1)},
    **_FAMILY,
)
