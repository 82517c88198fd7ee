"""Finding a batch size at which one import shows how every shape grows with the batch."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ipu.compiler.importer.pytorch.borrowing import tensors_in
from ipu.compiler.importer.pytorch.calling import Call
from ipu.compiler.importer.pytorch.watching import Eager, Tracker

_PRIMES = (29, 31, 37, 41, 43, 47)  # large enough that a size seldom is a multiple by chance
_MOST_INPUT = 2**20  # elements at a batch of 2, since the inputs are real tensors


def telling_batch(call_at: Callable[[int], Call], training: bool) -> int | None:
    """A prime at which a size is proportional to the batch if the prime divides it, and otherwise constant.

    None if that is not so, or if the module has weights, with which the runs that show it cost more than they save.
    """
    small = call_at(2)
    if not small.meta or sum(x.numel() for x in small.inputs.values()) > _MOST_INPUT:
        return None
    try:
        ops, sizes = _watched(small, training)
        prime = next((prime for prime in _PRIMES if all(size % prime for size in sizes if size)), None)
        other_ops, others = _watched(call_at(prime), training) if prime else ([], [])
    except Exception:  # the module is the user's code, and the import will say what is wrong with it
        return None
    return (
        prime if prime and (ops, sizes) == (other_ops, [n if n % prime else n // prime * 2 for n in others]) else None
    )


def _watched(call: Call, training: bool) -> tuple[list[Any], list[int]]:
    """The ops of a run, and the sizes of all that they read and make."""
    ops, sizes = [], []  # type: ignore[var-annotated]

    class Sizes(Tracker):
        def compute(self, op: Any, args: Any, kwargs: Any, varies: bool) -> Any:
            result = op(*args, **kwargs)
            ops.append(op)
            sizes.extend(size for x in tensors_in((args, kwargs, result)) for size in x.shape)
            return result

    with torch.inference_mode(False):
        Eager(call, training=training).run(tracker=Sizes)
    return ops, sizes
