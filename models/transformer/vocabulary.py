"""The embedding and the output layer."""

from __future__ import annotations

import functools
from typing import Iterator

import numpy as np

from ipu import builder as bF
from ipu.ir.dtypes import FLOAT32
from ipu.models.transformer.parameters import Matrix, Parameters
from ipu.models.transformer.shares import in_turn
from ipu.models.transformer.stored import ColumnSizes, Levelled, are_equal


class Vocabulary:
    """A table with a row for each token, which is an embedding, an output layer or both. Replicas share its rows."""

    def __init__(self, parameters: Parameters, name: str, shape: tuple[int, int], shard: int | None = None) -> None:
        """With `shard`, one replica holds it as variables of that many rows."""
        self._parameters, self.size = parameters, shape[0]
        table, share = parameters.stored(name, shape), in_turn(shape[0], parameters.replicas)
        sizes = None
        if parameters.quantises:  # an output layer's largest inputs meet its smallest columns, which need finer steps
            sizes = ColumnSizes(table)
            table = Levelled(sizes)
        if shard:
            firsts = range(0, self.size, shard)
            self.shards = [
                (first, parameters.matrix(f"{name}.{first}", table[first : first + shard])) for first in firsts
            ]
        elif parameters.replicas == 1:
            self.shards = [(0, parameters.matrix(name, table))]
        else:
            starts = [np.array([replica * share.shape[1]], np.int32) for replica in range(len(share))]
            self._first = bF.per_replica(starts, name=f"{name.lstrip('/')}.first")
            self.shards = [(0, parameters.matrix(name, table, share))]
        if sizes is not None:
            columns = bF.variable(sizes, f"{name.lstrip('/')}.columns")
            self.shards = [(first, matrix._replace(columns=columns)) for first, matrix in self.shards]

    def places(self, ids: bF.Tensor) -> Iterator[tuple[Matrix, bF.Tensor, bF.Tensor]]:
        """Each shard, which of the ids are in it, and their rows there. The others get row 0."""
        for first, matrix in self.shards:
            rows = ids - (first if self._parameters.replicas == 1 else self._first)
            inside = (rows > -1) & (rows < len(matrix.values))
            yield matrix, inside, bF.where(inside, rows, 0)

    def embed(self, ids: bF.Tensor) -> bF.Tensor:
        if len(self.shards) == self._parameters.replicas == 1:
            return self.shards[0][1].rows(ids)
        parts = [bF.where(inside[:, None], matrix.rows(rows), 0.0) for matrix, inside, rows in self.places(ids)]
        return self._parameters.summed(functools.reduce(bF.add, parts))

    def logits(self, x: bF.Tensor) -> bF.Tensor:
        """float32 [rows, tokens]."""
        own = bF.concat([matrix.times(x) for _, matrix in self.shards], 1)
        if self._parameters.replicas > 1:
            own = bF.all_gather(own).swapaxes(0, 1).flatten(1)[:, : self.size]
        return bF.cast(own, FLOAT32)


def both_ends(
    p: Parameters, embedding: str, head: str, shape: tuple[int, int], tied: bool, shard: int | None = None
) -> tuple[Vocabulary, Vocabulary]:
    """The embedding and the output layer. Of a tied pair a file may have either, or both after training untied them."""
    stored = p.find(head)
    if tied and stored and not p.find(embedding):
        embedding = stored
    elif not tied or (stored and not are_equal(p.stored(stored, shape), p.stored(embedding, shape))):
        return Vocabulary(p, embedding, shape, shard), Vocabulary(p, stored or f"/{head}", shape, shard)
    one = Vocabulary(p, embedding, shape, shard)
    return one, one
