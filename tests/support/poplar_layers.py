"""Our estimates for the single layers of PopLibs' own benchmarks, as its tools ran them.

The rows are those of graphcore/poplibs' tests/benchmark_results.csv, as JSON: a layer's sizes, with the `cycles` and
`bytes` that Poplar reported. The tools keep every operand and result live. To train, they add a bias, compute both
gradients and update the weights.
"""

import numpy as np

from ipu import builder as bF
from ipu.builder.records import costs
from ipu.builder.records.costs.tiles import in_turn
from ipu.builder.records.costs.vectors import over, summing
from ipu.builder.tensor import emit, emit_many
from ipu.ir.record import record_of

PLANNED = ("conv", "matmul", "gemm")


def node_of(row):
    def new(*shape):
        return bF.placeholder(row["dtype"], shape)

    kind = row["kind"]
    with bF.Graph():
        if kind == "conv":
            groups, window = row["groups"], {"strides": row["stride"], "pads": row["pads"]}
            x = new(row["batch"], groups * row["inputs"], *row["field"])
            y = emit("Conv", x, new(groups * row["outputs"], row["inputs"], *row["kernel"]), group=groups, **window)
        elif kind in PLANNED:
            y = new(row.get("groups", 1), row["m"], row["k"]) @ new(row.get("groups", 1), row["k"], row["n"])
        elif kind == "max_pool":
            x = new(row["batch"], row["channels"], *row["field"])
            y = emit("MaxPool", x, kernel_shape=row["kernel"], strides=row["stride"], pads=row["pads"])
        elif kind == "embedding":
            y = emit("Gather", new(*row["table"]), bF.placeholder("int32", [row["indices"]]))
        else:
            x, gates = new(row["steps"], row["batch"], row["inputs"]), row["hidden"] * (4 if kind == "lstm" else 3)
            y = emit_many(kind.upper(), [x, new(1, gates, row["inputs"]), new(1, gates, row["hidden"])], 1)[0]
    return y.ir.producer


def estimate(row):
    """Cycles and bytes."""
    node = node_of(row)
    cost, x, y = record_of(node).cost(node), node.inputs[0].info, node.outputs[0].info
    parts, held = [cost], costs.nbytes([*node.inputs, *node.outputs])
    if row["kind"] == "gemm":
        parts, held = [cost, over(y)], held + y.nbytes
    if row["train"]:
        parts.append(cost.gradients())
        held += y.nbytes + x.nbytes * (row["kind"] != "embedding")
        if row["kind"] in PLANNED:
            channels = y.shape[1 if row["kind"] == "conv" else -1]
            parts += [over(y), summing(y, channels), over(node.inputs[1].info), costs.step()]
        elif row["kind"] in ("lstm", "gru"):
            held += costs.nbytes(node.inputs[1:])
    total = in_turn(*parts)
    return total.cycles, held + total.scratch + total.code


def ratios(rows):
    """Ours over Poplar's, as [layer, cycles or bytes]."""
    return np.array([estimate(row) for row in rows]) / [[row["cycles"], row["bytes"]] for row in rows]


def errors(found):
    """[median or 90th percentile, cycles or bytes]. Half and double are both 100% off."""
    return np.percentile(np.maximum(found, 1 / found) - 1, [50, 90], axis=0)
