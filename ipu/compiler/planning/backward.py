"""What PopART's backward pass keeps and makes, along the forward pass's order. It visits the nodes in reverse.

- Stage k of N has 2(N - k) - 1 micro-batches in flight, and stashes for each what its gradients read. The last frees
  those tensors as its backward pass goes.
- With recomputation, a stage keeps only its inputs and checkpoints. The compiler marks checkpoints where they and what
  lies between two of them take least together, and after each layer if that is nearly as good. Those from
  `checkpointOutput` stand instead.
- A gradient lives from its tensor's last reader to its producer, with the parts that wait to be summed. Without
  accumulation, those of the weights wait for the update.
- PopART's TiedGather patterns are on, so a tied embedding's two gradients go to the accumulator separately. Any other
  weight of two stages has a partial gradient in the stash.
- The update holds the largest weight's step, its state if that comes from off the chip, and its gradient as the
  replicas sum it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Sequence

import numpy as np

from ipu.builder.attributes import CHECKPOINT, RECOMPUTE
from ipu.builder.autodiff.walk import backward_path
from ipu.compiler.planning.order import root_of, running_total, tied_variables
from ipu.compiler.planning.training import Training
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import record_of


def is_checkpoint(node: Node) -> bool:
    return node.attrs.get(RECOMPUTE) == CHECKPOINT


def is_tied_table(weight: Value, training: Training) -> bool:
    """Whether it is an embedding that an output layer reads transposed. PopART's TiedGather patterns then add each
    of its two gradients to the accumulator by itself (patterns/tiedgatherpattern.cpp).
    """
    users = sorted(weight.uses, key=lambda node: not record_of(node).sparse_gradient)
    if not (training.accumulate and len(users) == 2 and record_of(users[0]).sparse_gradient):
        return False
    value, node = weight, users[1]
    while len(node.inputs) == 1 and len(node.outputs[0].uses) == 1:
        value, (node,) = node.outputs[0], node.outputs[0].uses
    is_transposed = value.producer is not None and value.producer.op == "Transpose"
    return users[0].attrs.get("axis", 0) == 0 and record_of(node).serial and is_transposed and node.inputs[1] is value


class Backward:
    """Arrays have an entry for each node, and running totals one for each position.

    Attributes:
        trained: the variables that get a gradient.
        kept: for each node, the activations that its gradient reads. `saved` has their bytes.
        held: the running total of those, each at its first reader, after whose gradient it is free.
        gradients: the bytes of the activations' gradients that are live while its own is computed.
        weight_gradients: those that it makes for weights.
    """

    def __init__(self, graph: Graph, nodes: Sequence[Node], training: Training, decomposes: bool) -> None:
        self._nodes, self._training, self._decomposes = nodes, training, decomposes
        self.trained = set(filter(training.changes, tied_variables(graph, training)))
        loss = graph.find(training.loss)
        path = backward_path(graph, [loss] if loss else [], self.trained, zeros=True)
        self.path, self._varying = set(path.nodes), path.values
        self._add_kept()
        self._add_gradients()

    def _add_kept(self) -> None:
        viewed: dict[Value, Value] = {}  # a view, to the value whose memory it shares
        self.kept: list[list[Value]] = []
        first: dict[Value, int] = {}
        for index, node in enumerate(self._nodes):
            record = record_of(node)
            if record.view and not is_checkpoint(node) and node.outputs[0].info.size >= node.inputs[0].info.size:
                is_alone = all(value.is_constant for value in node.inputs[1:])
                viewed.update({node.outputs[0]: viewed.get(node.inputs[0], node.inputs[0])} if is_alone else {})
            read = [*record.saves(node)] if node in self.path else []
            if node.bodies and node in self.path:
                read += (value for inner in node.walk() if not record_of(inner).view for value in inner.outputs)
            self.kept.append([x for x in dict.fromkeys(viewed.get(x, x) for x in read) if x.weight is None])
            for value in self.kept[-1]:
                first.setdefault(value, index)
        self.saved = np.array([sum(value.info.nbytes for value in values) for values in self.kept], float)
        sizes = [value.info.nbytes for value in first]
        self.held = running_total(np.bincount(np.array([*first.values()], int), sizes, len(self._nodes)))

    def _add_gradients(self) -> None:
        """A tensor's gradient lives from its last reader's to its producer's. Each reader makes a part of it."""
        count, made, readers = len(self._nodes), {}, defaultdict(list)
        change, self.weight_gradients, shared = np.zeros((3, count + 1))
        for index, node in enumerate(self._nodes):
            if node not in self.path:
                continue
            record = record_of(node)
            made.update(dict.fromkeys(node.outputs, index))
            for value in (x for x in dict.fromkeys(node.reads[: record.gradient_inputs]) if x in self._varying):
                weight = root_of(value)
                if weight.weight is None:
                    readers[value].append(index)
                    shared[index] += record.view * value.info.nbytes
                elif not (
                    record.view
                    or (
                        record.sparse_gradient
                        and self._training.accumulate
                        and (len(weight.uses) == 1 or is_tied_table(weight, self._training))
                    )
                ):
                    readers[weight].append(index)
                    self.weight_gradients[index] += weight.info.nbytes
        self.waiting: dict[Value, list[int]] = {}  # the weights with several gradients to sum, and where each is made
        for value, places in readers.items():
            size = value.info.nbytes
            if value.weight is not None:
                self.waiting.update({value: places} if len(places) > 1 else {})
                continue
            spans = [(made.get(value, places[0]), places[-1])]
            spans += [(place if self._decomposes else places[0], place) for place in places[:-1]]
            for first, last in spans:
                change[first] += size
                change[last + 1] -= size
        self.gradients, self.weight_gradients = (
            np.maximum(np.cumsum(change) - shared, 0)[:-1],
            self.weight_gradients[:-1],
        )

    def waiting_bytes(self, weight: Value) -> int:
        """Of its partial gradients, until the last of them is made."""
        parts = len(self.waiting.get(weight, [0])) - 1
        return weight.info.nbytes * (min(parts, 1) if self._decomposes else parts)
