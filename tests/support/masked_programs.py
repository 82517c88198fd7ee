"""Random programs whose shapes depend on the data, each as an ONNX model and as NumPy."""

import itertools
from typing import Callable, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

ROWS, COLUMNS = 7, 3
STEPS = []


class Var(NamedTuple):
    """A float32 matrix. `value` computes it from the feeds."""

    name: str
    value: Callable


class Program:
    def __init__(self, rng):
        self.rng, self.nodes = rng, []
        self.vars = [Var(name, lambda feeds, name=name: feeds[name]) for name in "xy"]
        self.steps, self.numbers = [], itertools.count()

    def op(self, op, *inputs, outputs=1, **attrs):
        names = [f"{op}_{next(self.numbers)}" for _ in range(outputs)]
        inputs = [x.name if isinstance(x, Var) else x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, **attrs))
        return names if outputs > 1 else names[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self.op("Constant", value=onnx.numpy_helper.from_array(array))

    def length(self, x, axis):
        """int64 [1]."""
        return self.op("Gather", self.op("Shape", x), [axis])

    def floats(self, x):
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def model(self):
        graph = helper.make_graph(
            self.nodes,
            "g",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, [ROWS, COLUMNS]) for name in "xy"],
            [onnx.ValueInfoProto(name=x.name) for x in self.outputs],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def step(function):
    """It takes the program, a matrix and an axis, and gives its result's name and the same in NumPy."""
    STEPS.append(function)
    return function


def _chosen(p, x, axis):
    """A mask along the axis."""
    limit = p.pick(-2.5, 0.5, 1.5)
    mask = p.op("Greater", p.op("ReduceSum", x, [1 - axis], keepdims=0), limit)
    return mask, lambda a: a.sum(1 - axis) > limit


@step
def compress(p, x, axis):
    mask, of = _chosen(p, x, axis)
    return p.op("Compress", x, mask, axis=axis), lambda a: a.compress(of(a), axis)


@step
def gather_nonzero(p, x, axis):
    mask, of = _chosen(p, x, axis)
    places = p.op("Squeeze", p.op("NonZero", mask), [0])
    return p.op("Gather", x, places, axis=axis), lambda a: a.compress(of(a), axis)


@step
def masked_elements(p, x, axis):
    places = p.op("Transpose", p.op("NonZero", p.op("Less", x, 1.0)))
    return p.op("Unsqueeze", p.op("GatherND", x, places), [axis]), lambda a: np.expand_dims(a[a < 1], axis)


@step
def coordinates(p, x, axis):
    return p.floats(p.op("NonZero", x)), lambda a: np.array(a.nonzero())


@step
def masked_assignment(p, x, axis):
    places = p.op("Transpose", p.op("NonZero", p.op("Greater", x, 0.0)))
    updates = p.op("Sub", p.op("GatherND", x, places), 3.0)
    return p.op("ScatterND", x, places, updates), lambda a: np.where(a > 0, a - 3, a)


@step
def scatter_rows(p, x, axis):
    mask, of = _chosen(p, x, axis)
    places = p.op("NonZero", mask)
    updates = p.op("Neg", p.op("Compress", x, mask, axis=axis))
    places = p.op("Expand", places if axis else p.op("Transpose", places), p.op("Shape", updates))
    name = p.op("ScatterElements", x, places, updates, axis=axis)
    return name, lambda a: np.where(np.expand_dims(of(a), 1 - axis), -a, a)


@step
def arithmetic(p, x, axis):
    return p.op("Sub", p.op("Abs", x), 2.0), lambda a: abs(a) - 2


@step
def transpose(p, x, axis):
    return p.op("Transpose", x), np.transpose


@step
def flatten(p, x, axis):
    return p.op("Unsqueeze", p.op("Reshape", x, [-1]), [axis]), lambda a: np.expand_dims(a.ravel(), axis)


@step
def swap_lengths(p, x, axis):
    shape = p.op("Concat", p.length(x, 1), p.length(x, 0), axis=0)
    return p.op("Reshape", x, shape, allowzero=1), lambda a: a.reshape(a.shape[::-1])


@step
def concat(p, x, axis):
    mask, of = _chosen(p, x, axis)
    part = p.op("Compress", x, mask, axis=axis)
    return p.op("Concat", part, x, part, axis=axis), lambda a: np.concatenate(
        [a.compress(of(a), axis), a, a.compress(of(a), axis)], axis
    )


@step
def split(p, x, axis):
    first = p.op("Div", p.length(x, axis), 3)
    lengths = p.op("Concat", first, p.op("Sub", p.length(x, axis), first), axis=0)
    part = p.pick(0, 1)
    return p.op("Split", x, lengths, axis=axis, outputs=2)[part], lambda a: np.split(a, [a.shape[axis] // 3], axis)[
        part
    ]


@step
def fixed_slice(p, x, axis):
    start, end, stride = p.pick((0, 3, 1), (1, 99, 2), (-2, 99, 1), (1, -1, 1), (-1, -99, -1), (4, 0, -2))
    name = p.op("Slice", x, [start], [end], [axis], [stride])
    return name, lambda a: a[(slice(None),) * axis + (slice(start, end, stride),)]


def _count(p, x):
    """int64 [1]: how many of its elements are above 1."""
    above = p.op("Cast", p.op("Greater", x, 1.0), to=TensorProto.INT64)
    return p.op("Reshape", p.op("ReduceSum", above), [1])


@step
def computed_slice(p, x, axis):
    if p.pick(True, False):
        return p.op("Slice", x, [0], _count(p, x), [axis]), lambda a: np.split(a, [(a > 1).sum()], axis)[0]
    return p.op("Slice", x, _count(p, x), [999], [axis]), lambda a: np.split(a, [(a > 1).sum()], axis)[1]


@step
def top_k(p, x, axis):
    most, largest = p.pick(1, 3, 99), p.pick(0, 1)
    k = p.op("Min", p.length(x, axis), [most])
    sign, part = -1 if largest else 1, p.pick(0, 1)

    def ranked(a):
        order = np.split(np.argsort(sign * a, axis, kind="stable"), [most], axis)[0]
        return order if part else np.take_along_axis(a, order, axis)

    return p.floats(p.op("TopK", x, k, axis=axis, largest=largest, outputs=2)[part]), ranked


@step
def best_of_a_selection(p, x, axis):
    """As detectors do: a mask, the best of what is left, and other values at those places."""
    scores = p.op("Reshape", x, [-1])
    places = p.op("Transpose", p.op("NonZero", p.op("Greater", scores, -1.0)))
    left, others = p.op("GatherND", scores, places), p.op("GatherND", p.op("CumSum", scores, 0), places)
    order = p.op("TopK", left, p.op("Min", p.length(left, 0), [3]), outputs=2)[1]

    def best(a):
        mask = a.ravel() > -1
        return a.cumsum()[mask][np.argsort(-a.ravel()[mask], kind="stable")[:3]][None]

    return p.op("Unsqueeze", p.op("Gather", others, order), [0]), best


@step
def reduce(p, x, axis):
    op, function = p.pick(
        ("ReduceSum", lambda a: a.sum(axis, keepdims=True)),
        ("ReduceMax", lambda a: a.max(axis, keepdims=True, initial=-np.inf)),
        ("ReduceMin", lambda a: a.min(axis, keepdims=True, initial=np.inf)),
        ("ReduceL1", lambda a: abs(a).sum(axis, keepdims=True)),
    )
    return p.op("Clip", p.op(op, x, [axis]), -9.0, 9.0), lambda a: function(a).clip(-9, 9)


@step
def running_sum(p, x, axis):
    if p.pick(True, False):
        return p.op("CumSum", x, axis), lambda a: a.cumsum(axis)
    return p.op("CumSum", x, axis, reverse=1), lambda a: np.flip(np.flip(a, axis).cumsum(axis), axis)


@step
def product(p, x, axis):
    signs = p.op("Sign", x)
    pair = (signs, p.op("Transpose", signs))[:: -1 if axis else 1]
    return p.op("MatMul", *pair), lambda a: np.matmul(*(np.sign(a), np.sign(a).T)[:: -1 if axis else 1])


@step
def add_range(p, x, axis):
    numbers = p.op("Range", 0, p.op("Squeeze", p.length(x, axis), [0]), 1)
    name = p.op("Add", x, p.op("Unsqueeze", p.floats(numbers), [1 - axis]))
    return name, lambda a: a + np.expand_dims(np.arange(a.shape[axis]), 1 - axis)


@step
def unique(p, x, axis):
    part = p.pick(0, 1, 2, 3)
    name = p.op("Unsqueeze", p.floats(p.op("Unique", x, outputs=4)[part]), [axis])
    return name, lambda a: np.expand_dims(np.unique(a.ravel(), True, True, True)[part], axis)


@step
def pad(p, x, axis):
    return p.op("Pad", x, [1, 2], 5.0, [axis]), lambda a: np.pad(
        a, [(1, 2), (0, 0)][:: -1 if axis else 1], constant_values=5
    )


@step
def tile(p, x, axis):
    repeats = [2, 1][:: -1 if axis else 1]
    return p.op("Tile", x, repeats), lambda a: np.tile(a, repeats)


@step
def like_its_shape(p, x, axis):
    ones = p.op("ConstantOfShape", p.op("Shape", x), value=onnx.numpy_helper.from_array(np.ones(1, np.float32)))
    return p.op("Mul", ones, p.floats(p.length(x, axis))), lambda a: np.full(a.shape, a.shape[axis])


def _nested(p, build):
    outer, p.nodes = p.nodes, []
    inputs, outputs = build()
    nodes, p.nodes = p.nodes, outer
    return helper.make_graph(nodes, "g", *([onnx.ValueInfoProto(name=x) for x in each] for each in (inputs, outputs)))


@step
def branch(p, x, axis):
    functions = []

    def build():
        name, function = p.pick(*_PLAIN)(p, x, axis)
        functions.append(function)
        return [], [name]

    condition = p.op("Less", p.op("Size", x), 9) if p.pick(0, 1) else None
    test = (lambda a: a.size < 9) if condition else (lambda a: a.sum() > 0)
    condition = condition or p.op("Greater", p.op("ReduceSum", x, keepdims=0), 0.0)
    name = p.op("If", condition, then_branch=_nested(p, build), else_branch=_nested(p, build))
    return name, lambda a: functions[0 if test(a) else 1](a)


@step
def loop(p, x, axis):
    functions, names = [], [f"{part}_{next(p.numbers)}" for part in ("step", "going", "state")]

    def build():
        name, function = p.pick(compress, computed_slice, fixed_slice, top_k, running_sum)(p, names[2], axis)
        functions.append(function)
        return names, [p.op("Identity", names[1]), p.op("Sub", name, 1.0)]

    def repeated(a):
        for _ in range(min((a > 1).sum(), 3)):
            a = functions[0](a) - 1
        return a

    trips = p.op("Squeeze", p.op("Min", _count(p, x), 3), [0])
    return p.op("Loop", trips, True, x, body=_nested(p, build)), repeated


_GROWING = (concat, tile, product, pad, coordinates)
_PLAIN = [each for each in STEPS if each not in (*_GROWING, branch, loop)]


def random_program(seed, length=5):
    """Its first step is a selection, and one at most makes a matrix larger."""
    p = Program(np.random.default_rng(seed))
    for number in range(length):
        choices = [each for each in STEPS if each not in _GROWING or not set(p.steps) & set(_GROWING)]
        chosen, x = p.pick(*choices if number else (compress, gather_nonzero)), p.pick(*p.vars[-2:])
        name, function = chosen(p, x, p.pick(0, 1))
        p.steps.append(chosen)
        p.vars.append(Var(name, lambda feeds, x=x, f=function: np.asarray(f(x.value(feeds)), np.float32)))
    p.outputs = [p.vars[-1], *(x for x in p.vars[2:-1] if p.rng.random() < 0.3)]
    return p


def random_feeds(rng):
    """Small whole numbers, so that sums are exact. A selection may take all rows, or none."""
    low, high = [(-3, 4), (-3, 4), (-3, 0), (1, 4), (0, 2)][rng.integers(5)]
    return {name: rng.integers(low, high, (ROWS, COLUMNS)).astype(np.float32) for name in "xy"}
