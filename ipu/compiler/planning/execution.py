"""The session options that decide what PopART copies. The estimate and the session both take them from here.

The plan charges the copies that PopART's source shows:

- An If or a Call copies every outer tensor that a body reads, weights included, and its results.
- A Loop or a Scan copies its state, which includes the variables that it assigns, and the outer activations that it
  reads.
- A variable that a loop only reads is not copied if it is a compiled constant, or with `aliasZeroCopy`. PopART refuses
  that option in a pipeline and in training.
- A constant is held once for each nested graph that uses it.
- Each of several entry points is a loop of one iteration or none, so weights that they only read are not copied. Their
  results, and the variables that they assign, are that loop's state. Where that state is large, a stage is several
  such loops in turn, so that only one's is copied at a time.

Only one body runs at a time, but the code of all is counted. Time is that of the slower branch, of a loop's every
iteration up to `max_iterations`, and of the slowest entry point. `plan.entry_seconds` has each one's.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import Control, assignments, record_of
from ipu.ir.weights import PerReplica

ENTRY = "__entry"  # in a program of several entry points, the attribute that names a node's
_SAVED_BYTES = 2**16  # by keeping a weight in its narrow type, for which the others are no longer folded


class Execution(NamedTuple):
    pipelined: bool = False
    constant_weights: bool = True
    aliased: bool = False  # PopART's aliasZeroCopy

    def copies(self, value: Value, control: Control) -> bool:
        """Whether a body gets a copy of an outer value that it reads (popx/op/ifx.cpp and loopx.cpp)."""
        if value.is_variable and self.constant_weights:
            return control.state is None  # a loop takes the constant for its own
        return not (value.is_variable and control.aliases and self.aliased)


def _stays_variable(node: Node, variable: Value) -> bool:
    """A constant is the same on every replica. And PopART would fold its cast, and so store int8 weights as floats."""
    widened = bool(record_of(node).result_type) and node.outputs[0].info.nbytes - variable.info.nbytes >= _SAVED_BYTES
    return widened or isinstance(variable.weight, PerReplica)


def execution_of(graph: Graph, *, pipelined: bool, training: bool, writable: bool = False) -> Execution:
    """PopART gives each graph its own copy of a constant, so weights that several read must be variables.

    It lets a loop read a variable in place only with aliasZeroCopy, which it refuses in a pipeline and with the
    recomputation that training uses (ir.cpp).
    """
    nested = [node for node in graph.walk() if node.bodies]
    readers = Counter(
        value
        for each in (graph.graphs() if nested else ())
        for value in {value for node in each.nodes for value in node.inputs if value.is_variable}
    )
    kept = any(_stays_variable(node, value) for node in graph.walk() for value in node.inputs if value.is_variable)
    constant = not (training or writable or kept or assignments(graph) or max(readers.values(), default=0) > 1)
    could = (record_of(node).control.aliases and any(x.is_variable for x in node.reads) for node in nested)  # type: ignore[union-attr]
    return Execution(pipelined, constant, not (constant or pipelined or training) and any(could))
