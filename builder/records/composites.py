"""Ops of PopART's that are written here in other ops. Shape, cost, gradient and simulation all follow from that."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Sequence

import numpy as np

from ipu.builder.autodiff.walk import through
from ipu.builder.graph import Graph
from ipu.builder.ops import elementwise as F
from ipu.builder.ops import reductions
from ipu.builder.ops.control import inline
from ipu.builder.ops.indexing import gather, take_along_axis
from ipu.builder.ops.shapes import concat, flatten, pad, reshape, stack, swapaxes, transpose, unsqueeze
from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import DETACH, along, common_dtype, resize_edges
from ipu.builder.records.control import Others, nested
from ipu.builder.records.reducing import reduced_shape
from ipu.builder.records.simulation import Machine
from ipu.builder.tensor import Tensor, as_tensor, emit, emit_many
from ipu.ir import graph as ir
from ipu.ir.dtypes import FLOAT16, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import normalize_axis, require
from ipu.ir.record import Control, Cost, Lacking, Method, define, record_of

Expansion = Callable[..., Sequence[Tensor]]  # (node, *inputs) to its results


def _traced(node: Node, expand: Expansion) -> ir.Graph:
    """The expansion as a graph of its own."""
    with Graph() as scratch:
        graph = scratch.module.graph
        twins = [ir.Value(f"input{index}", value.info) if value else None for index, value in enumerate(node.inputs)]
        graph.inputs += filter(None, twins)
        results = expand(node, *(None if twin is None else Tensor(twin) for twin in twins))
        graph.outputs = [F.identity(result).ir for result in results[: len(node.outputs)]]
    return graph


def _cost(graph: ir.Graph) -> Cost:
    parts = [record_of(node).cost(node) for node in graph.nodes]

    def gradients() -> Cost:
        return costs.in_turn(*(Cost(x.cycles * x.backward, x.backward_scratch, x.backward_code) for x in parts))

    return costs.in_turn(*parts)._replace(gradients=gradients)


def composite(name: str, *, trains: bool, **methods: Method) -> Callable[[Expansion], Expansion]:
    def gradient(expand: Expansion) -> Any:
        return lambda node, dys, ys, *inputs: through(lambda *own: expand(node, *own), dys, *inputs)

    def register(expand: Expansion) -> Expansion:
        define(
            GRAPHCORE,
            name,
            shape=lambda node, *inputs: [value.info for value in _traced(node, expand).outputs],
            gradient=gradient(expand) if trains else DETACH,
            gradient_of_all=True,
            cost=lambda node: _cost(_traced(node, expand)),
            range=ranges.unknown,
            simulate=Lacking("the engine runs its expansion"),
            host=lambda node, machine: machine.body(node, _traced(node, expand)),
            methods=methods,
        )
        return expand

    return register


@composite("Sort", trains=True, sort=method(outputs=2, axis=-1, descending=0, stable=0))
def _sort(node: Node, x: Tensor) -> Sequence[Tensor]:
    axis = normalize_axis(node.attrs.get("axis", -1), x.ndim)
    return reductions.topk(x, x.shape[axis], axis, largest=bool(node.attrs.get("descending")))


@composite("ReduceMedian", trains=True, reducemedian=method(outputs=2, axes=None, keepdims=1))
def _median(node: Node, x: Tensor) -> Sequence[Tensor]:
    """The lower of two middle values. Its index counts through all the reduced axes."""
    shape = reduced_shape(node, x.info)[0].shape
    axes = sorted({axis % x.ndim for axis in node.attrs.get("axes", range(x.ndim))})
    rows = reshape(transpose(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes]), [math.prod(shape), -1])
    indices = reductions.topk(rows, (rows.shape[1] + 1) // 2, largest=False)[1][:, -1:]
    return reshape(take_along_axis(rows, indices, 1), shape), reshape(indices, shape)


@composite("Bucketize", trains=False, bucketize=method(right=0))
def _bucketize(node: Node, x: Tensor, boundaries: Tensor) -> Sequence[Tensor]:
    """A binary search, in which NaN is above every boundary."""
    require(boundaries.ndim == 1 and boundaries.size > 0, "the boundaries must be a vector that is not empty")
    count = boundaries.size
    low, high = (as_tensor(np.full(x.shape, end, np.int32)) for end in (0, count))
    for _ in range(count.bit_length()):
        middle = (low + high) // 2
        boundary = gather(boundaries, F.minimum(middle, count - 1))
        below = boundary > x if node.attrs.get("right") else (boundary > x) | (boundary == x)
        low, high = F.where(below, low, F.minimum(middle + 1, high)), F.where(below, middle, high)
    return [low]


@composite("GroupedGather", trains=True, groupedgather=method(axis=0, group_size=1))
def _grouped_gather(node: Node, x: Tensor, indices: Tensor) -> Sequence[Tensor]:
    axis, groups = normalize_axis(node.attrs.get("axis", 0), x.ndim), node.attrs.get("group_size", 1)
    if groups == 1:
        return [emit("Gather", x, indices, axis=axis)]
    require(axis > 0 and x.shape[:1] == indices.shape[:1] == (groups,), f"axis 0 must hold the {groups} groups")
    return [stack([emit("Gather", table, own, axis=axis - 1) for table, own in zip(x, indices)])]


@composite("IncrementMod", trains=False, incrementmod=method("increment", "modulus"))
def _increment_mod(node: Node, x: Tensor) -> Sequence[Tensor]:
    increment, modulus = (as_tensor(np.array(node.attrs[key]).astype(x.dtype)) for key in ("increment", "modulus"))
    return [emit("Fmod", x + increment, modulus, domain=GRAPHCORE)]


@composite("NormalizeImage", trains=False, normalize_image=method(scale=1.0))
def _normalize_image(node: Node, image: Tensor, offsets: Tensor, scales: Tensor) -> Sequence[Tensor]:
    """Three channels, which come last, are padded to four."""
    dtype = FLOAT16 if image.dtype == "uint8" else image.info.dtype
    require(image.shape[-1:] == offsets.shape == scales.shape == (3,), "needs three channels, offsets and scales")
    require(common_dtype(offsets.info, scales.info) == dtype, f"the offsets and scales must be {dtype}")
    image, offsets, scales = (F.cast(x, "float32") for x in (image, offsets, scales))
    wide = (image * node.attrs.get("scale", 1.0) - offsets) * scales
    return [pad(F.cast(wide, dtype), [(0, 0)] * (image.ndim - 1) + [(0, 1)])]


@composite("TensorRemap", trains=True, tensorremap=method(remap_type=0))
def _remap(node: Node, x: Tensor, *like: Tensor) -> Sequence[Tensor]:
    return [x]


def _lstm_attributes(given: dict[str, Any]) -> None:
    given["output_full_sequence"] = given.pop("outputFullSequence")


@composite("LSTM", trains=True, lstm=method(outputs=2, arrange=_lstm_attributes, outputFullSequence=1))
def _lstm(node: Node, x: Tensor, weights: Tensor, biases: Any = None, state: Any = None, lengths: Any = None) -> Any:
    """PopLibs' gates are forget, input, candidate, output, and its weights are [4, inputs + hidden, hidden]."""
    require(x.ndim == weights.ndim == 3, "needs three dimensions in the input and the weights")
    inputs, size, order = x.shape[2], weights.shape[2], [1, 3, 0, 2]
    require(weights.shape[:2] == (4, inputs + size), f"the weights must be [4, {inputs + size}, {size}]")
    rows = reshape(swapaxes(gather(weights, order), 1, 2), [1, 4 * size, -1])
    bias = None if biases is None else pad(reshape(gather(biases, order), [1, -1]), [(0, 0), (0, 4 * size)])
    starts = [] if state is None else [state[:1], state[1:]]
    y, last, cell = emit_many("LSTM", [x, rows[..., :inputs], rows[..., inputs:], bias, lengths, *starts], 3)
    return [y[:, 0] if node.attrs.get("output_full_sequence", 1) else last[0], cell[0]]


_PER_AXIS = {"dilations": 1, "inDilations": 1, "pads": 2, "outPads": 2, "strides": 1}  # how many numbers for each
_PER_CONV = {
    "availableMemoryProportions": "__available_memory",
    "partialsTypes": "__partials_type",
    "enableConvDithering": "__enable_conv_dithering",
}


def _flatten_convolutions(given: dict[str, Any]) -> None:
    """Each has three inputs, of which the bias may be empty, and each attribute is one list for them all."""
    convs = given["args"]
    require(len(convs) > 0, "MultiConvOp has no input tensors")
    for inputs in convs:
        require(len(inputs) >= 2, "Each convolution of MultiConvOp must have at least two inputs - data and weights")
        require(
            len(inputs) <= 3, "Each convolution of MultiConvOp can have at most three inputs - data, weights, and bias"
        )
    for key in (*_PER_AXIS, *_PER_CONV):
        sets = given.pop(key)
        require(
            len(sets) in (0, len(convs)),
            f"For MultiConvOp, number of {key} parameter sets ({len(sets)}) does not match the number of input sets "
            f"({len(convs)})",
        )
        given[_PER_CONV.get(key, key)] = list(sets if key in _PER_CONV else itertools.chain(*sets))
    given.update(args=[x for inputs in convs for x in [*inputs, ""][:3]], num_outputs=len(convs), numConvs=len(convs))


def _spread(x: Tensor, gaps: Sequence[int]) -> Tensor:
    """With gap - 1 zeros between neighbours, on each spatial axis."""
    for axis, gap in enumerate(gaps, 2):
        if gap > 1:
            spaced = pad(unsqueeze(x, axis + 1), [(0, (gap - 1) * (a == axis + 1)) for a in range(x.ndim + 1)])
            x = reshape(spaced, along(x, axis, -1))[(slice(None),) * axis + (slice(1 - gap),)]
    return x


_MULTICONV: dict[str, Any] = {
    **dict.fromkeys([*_PER_AXIS, "availableMemoryProportions", "partialsTypes"], ()),
    **dict.fromkeys(["planType", "perConvReservedTiles", "cycleBackOff"]),
    "enableConvDithering": (),
}


@composite("MultiConv", trains=True, multiconv=method(arrange=_flatten_convolutions, **_MULTICONV))
def _multiconv(node: Node, *inputs: Any) -> Sequence[Tensor]:
    convs = list(zip(inputs[::3], inputs[1::3], [*inputs[2::3], None]))
    axes, done, results = sum(x.ndim - 2 for x, _, _ in convs), 0, []
    for key, each in _PER_AXIS.items():
        require(len(node.attrs.get(key, ())) in (0, each * axes), f"{key} needs {each * axes} numbers in all")
    for x, weight, bias in convs:
        rank = x.ndim - 2
        own: Any = {key: node.attrs.get(key, [])[n * done : n * (done + rank)] or None for key, n in _PER_AXIS.items()}
        gaps, edges, done = own.pop("inDilations"), own.pop("outPads"), done + rank
        y = emit("Conv", _spread(x, gaps or ()), weight, group=max(x.shape[1] // weight.shape[1], 1), **own)
        y = resize_edges(y, [(0, 0), (0, 0), *zip(edges[:rank], edges[rank:])]) if edges else y
        results.append(y if bias is None else y + reshape(bias, [-1] + [1] * rank))
    return results


def _copy_rows(source: Tensor, rest: Any, size: int, counts: Any, starts: Any, places: Any) -> Tensor:
    """`size` rows, where counts[i] from places[i] on are the source's from starts[i] on, and the others are `rest`."""
    counts, starts, places = (F.cast(as_tensor(x), "int32")[:, None] for x in (counts, starts, places))
    within = np.arange(size, dtype=np.int32) - places
    rows = reductions.max(F.where((within >= 0) & (within < counts), within + starts, -1), 0)
    return F.where(reshape(rows >= 0, [-1] + [1] * (source.ndim - 1)), emit("Gather", source, F.maximum(rows, 0)), rest)


@composite("SequenceSlice", trains=False, sequenceslice=method(zeroUnused=0))
def _sequence_slice(node: Node, source: Tensor, destination: Tensor, *runs: Tensor) -> Sequence[Tensor]:
    common_dtype(source.info, destination.info)
    require(source.shape[1:] == destination.shape[1:], "the source and the destination must have rows of one shape")
    require(len(runs) == 3 and {x.shape for x in runs} == {(runs[0].size,)}, "needs three vectors of one length")
    return [_copy_rows(source, 0 if node.attrs.get("zeroUnused") else destination, len(destination), *runs)]


def _packed_parameters(node: Node) -> list[Info]:
    lengths, batch = node.attrs["maxSequenceLengths"], node.attrs["callbackBatchSize"]
    require(len(node.inputs) == 3 * len(lengths) + 2, "needs data, offsets and lengths for each maxSequenceLength")
    require(node.inputs[-1].info.size % batch == 0, f"callbackBatchSize, {batch}, must divide the number of sequences")
    return [Info((batch, n, *x.info.shape[1:]), x.info.dtype) for n, x in zip(lengths, node.inputs[::3])]


def _packed_shape(node: Node, *inputs: Info) -> list[Info]:
    shape, dtype = node.bodies["callback"].outputs[0].info
    return [Info((node.attrs["resultSize"], *shape[2:]), dtype)]


def _packed(node: Node, *inputs: Tensor, others: Others | None = None) -> list[Tensor]:
    """Pad each sequence with zeros, give them to the callback a batch at a time, and pack what it returns."""
    count, batch, padded = inputs[-1].size, node.attrs["callbackBatchSize"], []
    for n, data, offsets, lengths in zip(node.attrs["maxSequenceLengths"], inputs[::3], inputs[1::3], inputs[2::3]):
        rows = _copy_rows(data, 0, count * n, lengths, offsets, np.arange(count) * n)
        padded.append(reshape(rows, [count // batch, batch, n, *data.shape[1:]]))
    results = concat([inline(node.bodies["callback"], part, others)[0] for part in zip(*padded)])
    starts = np.arange(count) * (math.prod(results.shape[:2]) // count)
    return [_copy_rows(flatten(results, 0, 1), 0, node.attrs["resultSize"], inputs[-1], starts, inputs[-2])]


def _expand_packed(node: Node, others: Others) -> list[Tensor]:
    return _packed(node, *(others[x] if x in others else Tensor(x) for x in node.inputs), others=others)


def _run_packed(node: Node, machine: Machine) -> Any:
    return machine.body(node, _traced(node, _packed))


def _batches(node: Node) -> int:
    return node.inputs[-1].info.size // node.attrs["callbackBatchSize"]


nested(
    GRAPHCORE,
    "PackedDataBlock",
    Control(_packed_parameters, _batches, False, False, _expand_packed, lambda node, most: _batches(node)),
    shape=_packed_shape,
    host=_run_packed,
    methods={"packedDataBlock": method("maxSequenceLengths", "resultSize", "callbackBatchSize", "callback")},
)

# By degree: the polynomial of each piece of a uniform B-spline, highest power first.
_B_SPLINES = {
    1: np.array([[-1, 1], [1, 0]]),
    2: np.array([[1, -2, 1], [-2, 2, 1], [1, 0, 0]]) / 2,
    3: np.array([[-1, 3, -3, 1], [3, -6, 0, 4], [-3, 3, 3, 1], [1, 0, 0, 0]]) / 6,
}


@composite("SplineBasis", trains=False, splinebasis=method("degree", outputs=2))
def _spline_basis(node: Node, pseudo: Tensor, sizes: Tensor, is_open: Tensor) -> Sequence[Tensor]:
    degree = node.attrs["degree"]
    require(degree in _B_SPLINES, f"the degree must be 1, 2 or 3, not {degree}")
    require(pseudo.ndim == 2 and sizes.shape == is_open.shape == pseudo.shape[1:], "needs [E, D], [D] and [D]")
    sizes = F.cast(sizes, "int32")
    place = unsqueeze(F.cast(pseudo, "float32") * F.cast(sizes - degree * F.cast(is_open, "int32"), "float32"), -1)
    first = F.floor(place)
    pieces: Any = 0
    for coefficients in _B_SPLINES[degree].T.astype(np.float32):
        pieces = pieces * (place - first) + coefficients
    knots = (F.cast(first, "int32") + np.arange(degree + 1, dtype=np.int32)) % sizes[:, None]
    basis, indices = pieces[:, -1], knots[:, -1]
    for axis in reversed(range(len(sizes) - 1)):  # the first axis runs fastest
        basis = flatten(basis[:, :, None] * pieces[:, None, axis], 1)
        indices = flatten(indices[:, :, None] * sizes[axis] + knots[:, None, axis], 1)
    return F.cast(basis, pseudo.dtype), indices


@composite("SplineWeighting", trains=False, splineweighting=method())
def _spline_weighting(node: Node, x: Tensor, weights: Tensor, basis: Tensor, indices: Tensor) -> Sequence[Tensor]:
    require((x.ndim, weights.ndim, basis.ndim, indices.ndim) == (2, 3, 2, 2), "needs tensors of ranks 2, 3, 2 and 2")
    common_dtype(x.info, weights.info, basis.info)
    return [(basis[:, None] @ (x[:, None, None] @ emit("Gather", weights, indices))[:, :, 0])[:, 0]]
