"""Random graphs of bF ops and of ONNX ops, each with what NumPy computes for it.

Values are few and mostly exact, so that rounding cannot move one across a step. For a longer search than CI's:

    python tests/support/random_graphs.py FIRST_SEED COUNT
"""

import sys
import warnings

import numpy as np
import onnx
from scipy import special

import ipu
from ipu import builder as bF

DTYPES = ["float32"] * 4 + ["float16", "int32", "int32", "uint32", "int8", "uint8", "int16", "bool"]


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "f":
        usual, rare = rng.integers(-8, 9, shape) / 2, [np.nan, np.inf, -np.inf, -np.inf]
    else:
        limits = np.iinfo(dtype)
        usual, rare = rng.integers(-4, 9, shape), [limits.min, limits.max, limits.max // 2 + 2, 2**24 + 1, -1]
    share = rng.choice([0, 0.05, 0.3, 0.9])
    return np.where(rng.random(shape) < share, rng.choice(rare, shape), usual).astype(dtype)


def random_shape(rng):
    rank = int(rng.integers(6))
    sizes = [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5] + [17, 40] * (rank < 3)
    return tuple(int(rng.choice(sizes[rng.random() < 0.7 :])) for _ in range(rank))


def wide(x):
    """As bF computes on it."""
    return x.astype("int32") if x.dtype.kind != "f" and x.dtype.itemsize < 4 else x


def through_float64(function):
    return lambda x: function(x.astype("float64")).astype(x.dtype)


def nonzero(b):
    return np.where(b == 0, np.ones_like(b), b)


def in_int64(function):
    """An older NumPy dies of the least int32 over -1."""
    return lambda a, b: function(a.astype("int64"), b.astype("int64")).astype(a.dtype)


def truncated(a, b):
    return (a - np.fmod(a, b)) // b


def largest_first(x, axis):
    """NaN first, and ties in order."""
    key = np.where(np.isnan(x), 1e300, x.astype("float64").clip(-1e200, 1e200))
    return np.argsort(-key, axis, kind="stable")


def softmax(x, axis):
    powers = np.exp(x.astype("float64") - x.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def product(a, b):
    """Term by term, since BLAS may skip a zero beside an inf."""
    left, right = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    dtype = "float64" if a.dtype.kind == "f" else a.dtype
    total = (left[..., None].astype(dtype) * right[..., None, :, :]).sum(-2, dtype)
    return total.reshape((np.zeros(a.shape) @ np.zeros(b.shape)).shape).astype(a.dtype)


def total(function, x, *arguments, **options):
    """A sum or a product that wraps around in integers, and is rounded once in floats."""
    return function(x, *arguments, dtype="float64" if x.dtype.kind == "f" else x.dtype, **options).astype(x.dtype)


# Name: the kinds of dtype that it takes, and NumPy's version. Those that round end a chain.
UNARY = {
    "neg": ("fiu", np.negative),
    "abs": ("fiu", np.abs),
    "sign": ("fiu", np.sign),
    "relu": ("fi", lambda x: np.maximum(x, np.zeros_like(x))),
    "floor": ("f", np.floor),
    "ceil": ("f", np.ceil),
    "round": ("f", np.round),
    "isnan": ("f", np.isnan),
    "isinf": ("f", np.isinf),
    "logical_not": ("b", np.logical_not),
}
ROUNDING = {
    **{name: getattr(np, name) for name in "exp expm1 log log1p sqrt sin cos tanh sinh cosh".split()},
    "atan": np.arctan,
    "erf": special.erf,
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
}
BINARY = {
    **{name: ("fiu", getattr(np, name)) for name in "add maximum minimum less greater_equal".split()},
    **{name: ("b", getattr(np, name)) for name in ("logical_and", "logical_or", "logical_xor")},
    "sub": ("fiu", np.subtract),
    "mul": ("fiu", np.multiply),
    "equal": ("fiub", np.equal),
}


class Chains:
    """Draws ops on earlier results. A value is a pair: the graph's tensor and NumPy's array."""

    def __init__(self, seed):
        self.rng, self.feeds, self.values, self.results, self.story = np.random.default_rng(seed), {}, [], [], []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def leaf(self, shape, dtype, array=None):
        array = random_array(self.rng, shape, dtype) if array is None else np.asarray(array)
        return self.source(array, self.pick(["input", "input", "constant", "variable"])), array

    def beside(self, x, dtype=None):
        """A value that broadcasts with `x`."""
        dtype = dtype or x.dtype
        known = [pair for pair in self.values if (pair[1].shape, pair[1].dtype) == (x.shape, dtype)]
        if known and self.rng.random() < 0.3:
            return self.pick(known)
        shape = [size if self.rng.random() < 0.7 else 1 for size in x.shape[self.rng.integers(x.ndim + 1) :]]
        return self.leaf(tuple(shape), dtype)

    def axes(self, x):
        return tuple(axis - x.ndim * int(self.rng.integers(2)) for axis in range(x.ndim) if self.rng.random() < 0.5)

    def factor(self, x):
        """What `x` can be multiplied by as a matrix."""
        shape = self.pick([x.shape[-1:], (x.shape[-1], 3), (*x.shape[:-2], x.shape[-1], 2)])
        return self.leaf(shape, x.dtype)

    def grow(self, steps=12):
        for _ in range(steps):
            if not self.values or self.rng.random() < 0.15:
                self.values.append(self.leaf(random_shape(self.rng), self.pick(DTYPES)))
            pair = self.values[-1] if self.rng.random() < 0.7 else self.pick(self.values)
            name, tensor, array, exact = self.pick([*self.steps(*pair)])()
            array = np.asarray(array)
            self.story.append(f"{name}({pair[1].dtype}{list(pair[1].shape)})")
            small = array.dtype.kind != "f" or (np.abs(array[np.isfinite(array)]) <= 64).all()
            if exact and small and (array.dtype.kind != "f" or not (array[np.isfinite(array)] * 16 % 1).any()):
                self.values.append((tensor, array))
                if self.rng.random() < 0.6:  # what is fetched cannot be fused away
                    continue
            self.results.append((self.story[-1], tensor, array))
        self.results.append(("the last", *self.values[-1]))

    def compare(self, actual):
        for (name, _, expected), found in zip(self.results, actual):
            message = f"{name} in {' '.join(self.story)}"
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), message
            tolerance = {"float32": 2e-5, "float16": 4e-3}.get(expected.dtype.name)
            if tolerance:
                np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=message)
            else:
                np.testing.assert_array_equal(found, expected, err_msg=message)


class Built(Chains):
    def source(self, array, kind):
        if kind != "input":
            return bF.constant(array) if kind == "constant" else bF.variable(array)
        tensor = bF.placeholder(array.dtype, array.shape)
        self.feeds[tensor] = array
        return tensor

    def steps(self, t, x):
        kind, rng = x.dtype.kind, self.rng

        def unary():
            name = self.pick([name for name in UNARY if kind in UNARY[name][0]])
            return name, getattr(bF, name)(t), UNARY[name][1](x), True

        def binary():
            name = self.pick([name for name in BINARY if kind in BINARY[name][0]])
            (t1, a), (t2, b) = [(t, x), self.beside(x)][:: self.pick([1, -1])]
            return name, getattr(bF, name)(t1, t2), BINARY[name][1](a, b), True

        def where():
            (mask, m), (u, b) = self.beside(x, np.dtype(bool)), self.beside(x)
            return "where", bF.where(mask, t, u), np.where(m, x, b), True

        def cast():
            dtype = self.pick(["float32", "float16", "bool"] if kind == "f" else DTYPES)
            if t.value is not None or (dtype == "float16" and x.dtype.itemsize == 4 and kind != "f"):
                dtype = "float32"
            return f"cast to {dtype}", bF.cast(t, dtype), x.astype(dtype), True

        def transpose():
            last_two = [*range(x.ndim - 2), *range(x.ndim)[-2:][::-1]]
            order = self.pick([last_two, rng.permutation(x.ndim).tolist()])
            return f"transpose {order}", bF.transpose(t, order), x.transpose(order), True

        def reshape():
            shape = self.pick([x.shape[::-1], (x.size,), (1, *x.shape)[-5:]])
            return "reshape", bF.reshape(t, shape), x.reshape(shape), True

        def sliced():
            key = tuple(self.pick([np.s_[:], np.s_[1:], np.s_[::-1], np.s_[::2], np.s_[:-1]]) for _ in x.shape)
            return f"slice {key}", t[key], x[key], True

        def summed():
            name, axes, keep = self.pick(["sum", "sum", "prod"]), self.axes(x), bool(rng.integers(2))
            name = "sum" if kind == "f" and x.size > 8 else name
            y = total(getattr(np, name), wide(x), axes, keepdims=keep)
            return f"{name} {axes}", getattr(bF, name)(t, axes, keep), y, True

        def rounding():
            name = self.pick(list(ROUNDING))
            return name, getattr(bF, name)(t), through_float64(ROUNDING[name])(x), False

        def clip():
            low, high = self.pick(
                [(-1, 2), (0, None), (None, 3), (-np.inf, 1.0), (0.0, np.inf)][: 3 + 2 * (kind == "f")]
            )
            return f"clip {low} {high}", bF.clip(t, low, high), np.clip(x, low, high).astype(x.dtype), True

        def divide():
            u, b = self.beside(x)
            if kind == "f":  # adding 0 gives a zero one sign
                name = self.pick(["div", "mod", "floor_divide"])
                return (
                    name,
                    getattr(bF, name)(t, u + 0.0),
                    getattr(np, name.replace("div", "divide", name == "div"))(x, b + x.dtype.type(0)),
                    False,
                )
            name = self.pick(["mod", "floor_divide"])
            return name, getattr(bF, name)(t, bF.where(u == 0, 1, u)), in_int64(getattr(np, name))(x, nonzero(b)), True

        yield from (unary, binary, binary, where, cast, transpose, transpose, reshape, sliced, summed)
        yield from [rounding] * 2 * (kind == "f") + [clip] * (kind in "fi") + [divide] * (kind != "b")
        if not x.ndim:
            return
        axis = int(rng.integers(-x.ndim, x.ndim))

        def concat():
            u, b = self.leaf(x.shape, x.dtype)
            return "concat", bF.concat([t, u], axis), np.concatenate([x, b], axis), True

        def cumsum():
            return f"cumsum {axis}", bF.cumsum(t, axis), total(np.cumsum, wide(x), axis), True

        def matmul():
            u, b = self.factor(x)
            if b.ndim == 2 and rng.random() < 0.5:
                return (
                    f"matmul {b.shape}, turned",
                    u.T @ bF.swapaxes(t, -1, -min(x.ndim, 2)),
                    product(b.T, x.swapaxes(-1, -min(x.ndim, 2))),
                    True,
                )
            return f"matmul {b.shape}", t @ u, product(x, b), True

        yield from [concat, cumsum] + [matmul] * 3 * (kind == "f")
        if not x.shape[axis]:
            return

        def extreme():
            name, keep = self.pick(["max", "min", "argmax", "argmin"]), bool(rng.integers(2))
            over = self.axes(x) if x.size and "arg" not in name else axis
            y = getattr(np, name)(x, over, keepdims=keep)
            return f"{name} {over}", getattr(bF, name)(t, over, keep), y.astype("int32") if "arg" in name else y, True

        def topk():
            k, largest = int(rng.integers(x.shape[axis])) + 1, bool(rng.integers(2))
            order = largest_first(x, axis) if largest else np.argsort(x, axis, kind="stable")
            y = np.take_along_axis(x, order.take(range(k), axis), axis)
            return f"topk {axis} {largest}", bF.topk(t, k, axis, largest=largest)[0], y, True

        def gather():
            u, at = self.leaf(None, None, rng.integers(-x.shape[axis], x.shape[axis], rng.integers(4), "int32"))
            return f"gather {axis}", bF.gather(t, u, axis), x.take(at, axis), True

        def normalise():
            return f"softmax {axis}", bF.softmax(t, axis), softmax(x, axis), False

        yield from [extreme, extreme, topk, gather] + [normalise] * (kind == "f")

    def check(self):
        with bF.Graph() as graph:
            self.grow()
        with ipu.Session(graph, [tensor for _, tensor, _ in self.results], device="sim") as session:
            self.compare(session.run(self.feeds))


class Imported(Chains):
    """Through the importer's rules, and through its folding where all of an op's inputs are constants."""

    def __init__(self, seed):
        super().__init__(seed)
        self.graph = onnx.GraphProto(name="random")

    def source(self, array, kind):
        name = f"x{len(self.graph.input) + len(self.graph.initializer)}"
        if kind == "input":
            self.feeds[name], code = array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            self.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
        else:
            self.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def node(self, op, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.source(np.asarray(x), "constant") for x in inputs]
        self.graph.node.append(onnx.helper.make_node(op, names, [f"y{len(self.graph.node)}"], **attrs))
        return self.graph.node[-1].output[0]

    def steps(self, t, x):
        kind, rng, node = x.dtype.kind, self.rng, self.node

        def cast():
            dtype = np.dtype(self.pick(["float32", "bool"] if kind == "f" else [d for d in DTYPES if d != "float16"]))
            return (
                f"Cast {dtype}",
                node("Cast", t, to=onnx.helper.np_dtype_to_tensor_dtype(dtype)),
                x.astype(dtype),
                True,
            )

        def where():
            (mask, m), (u, b) = self.beside(x, np.dtype(bool)), self.beside(x)
            return "Where", node("Where", mask, t, u), np.where(m, x, b), True

        def transpose():
            return "Transpose", node("Transpose", t), x.T, True

        yield from (cast, where, transpose)
        if kind == "b":
            return

        def unary():
            name = self.pick(["Abs", "Sign"] + ["Neg", "Relu"] * (kind != "u") + ["Floor", "Round"] * (kind == "f"))
            return name, node(name, t), UNARY[name.lower()][1](x), True

        def rounding():
            name = self.pick("Exp Log Sqrt Tanh Erf Sigmoid Softplus Gelu Elu".split())
            return name, node(name, t), through_float64(ROUNDING[name.lower()])(x), False

        def binary():
            names = {"Add": "add", "Sub": "sub", "Mul": "mul", "Max": "maximum", "Min": "minimum", "Less": "less"}
            name, (u, b) = self.pick(list(names)), self.beside(x)
            return name, node(name, t, u), BINARY[names[name]][1](x, b), True

        def clip():
            low, high = (
                x.dtype.type(self.pick([bound, sign * np.inf]) if kind == "f" else bound)
                for bound, sign in ((1, -1), (3, 1))
            )
            bounds = self.pick([(low, high), (low, None), (None, high)])
            return (
                f"Clip {bounds}",
                node("Clip", t, *("" if b is None else b for b in bounds)),
                np.clip(x, *bounds),
                True,
            )

        def divide():
            u, b = self.leaf(None, None, nonzero(random_array(rng, x.shape[1:], x.dtype)))
            name, attrs, function = self.pick(
                [("Div", {}, truncated), ("Mod", {}, np.mod), ("Mod", {"fmod": 1}, np.fmod)]
            )
            return f"{name} {attrs}", node(name, t, u, **attrs), in_int64(function)(x, b), True

        def power():
            u, b = self.leaf(None, None, rng.choice([0, 1, 2, 3, 7, 33, 100], x.shape[1:]).astype("int32"))
            return "Pow", node("Pow", t, u), np.power(x.astype("int64"), b.astype("int64")).astype(x.dtype), True

        def reduce():
            axes, keep = self.axes(x), int(rng.integers(2))
            functions = {
                "ReduceSum": lambda: total(np.sum, x, axes, keepdims=keep),
                "ReduceL1": lambda: total(np.sum, np.abs(x), axes, keepdims=keep),
                **({"ReduceProd": lambda: total(np.prod, x, axes, keepdims=keep)} if kind != "f" else {}),
                **({"ReduceSumSquare": lambda: total(np.sum, x * x, axes, keepdims=keep)} if x.itemsize == 4 else {}),
                **(
                    {"ReduceMax": lambda: x.max(axes, keepdims=keep), "ReduceMin": lambda: x.min(axes, keepdims=keep)}
                    if x.size
                    else {}
                ),
            }
            name = self.pick(list(functions))
            y = node(name, t, np.array(axes, "int64"), keepdims=keep, noop_with_empty_axes=1)
            return f"{name} {axes}", y, functions[name](), True

        yield from [unary, binary, binary, clip, reduce, reduce] + [rounding] * (kind == "f")
        yield from [divide] * (kind != "f") + [power] * (x.dtype == "int32")
        if not x.ndim:
            return
        axis = int(rng.integers(-x.ndim, x.ndim))

        def cumsum():
            return f"CumSum {axis}", node("CumSum", t, np.int64(axis)), total(np.cumsum, x, axis), True

        def matmul():
            u, b = self.factor(x)
            return f"MatMul {b.shape}", node("MatMul", t, u), product(x, b), True

        def arg():
            name = self.pick(["ArgMax", "ArgMin"])
            y = node("Cast", node(name, t, axis=axis, keepdims=0), to=onnx.TensorProto.INT32)
            return f"{name} {axis}", y, getattr(np, name.lower())(x, axis).astype("int32"), True

        yield from [cumsum, matmul] * (x.itemsize == 4) + [arg] * bool(x.shape[axis])

    def check(self):
        self.grow()
        names = [self.node("Identity", name) for _, name, _ in self.results]
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        model = onnx.helper.make_model(self.graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 20)])
        with ipu.Session(ipu.compile(model), device="sim") as session:
            results = session.run(self.feeds)
        self.compare([results[name] for name in names])


def check(kind, seed):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kind(seed).check()


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        for kind in (Built, Imported):
            try:
                check(kind, seed)
            except Exception as error:
                print(kind.__name__, seed, type(error).__name__, " ".join(str(error).split())[:400], flush=True)
