"""What Python adds to a call unseen by any graph, found by comparing the module with itself.

Torch's generator starts alike in each call, so this works for a module that draws random numbers too.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import Any, Iterable, Sequence

import torch

from ipu.compiler.importer.aten.tensors import array_from, same_values
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.pytorch import samples
from ipu.compiler.importer.pytorch.blame import agree, allowance
from ipu.compiler.importer.pytorch.watching import TESTS, Answers, Eager, Run, Site, same_outputs

_CALLS = 8


def is_drawn(eager: Eager, run: Run) -> bool:
    """Whether the result depends on Python's or NumPy's random numbers."""
    return run.draws and not all(same_outputs(run, eager.run()) for _ in range(_CALLS))


def state(eager: Eager, run: Run) -> Problem | None:
    """The problem if earlier calls change the example's result, other than through buffers and parameters."""
    if not run.remembered:
        return None
    example = eager.call.examples()
    other = next(samples.seconds(example))
    with eager.borrowed() as loan, eager.call.running():
        saved = [(held, key, held[key].detach().clone()) for held, key in eager.call.slots(run.changed)]
        for batch in itertools.islice(itertools.cycle([other, example]), _CALLS):
            for held, key, value in saved:
                held[key].data = value.clone()
            with torch.random.fork_rng(devices=[]), suppress(Exception):  # the module may refuse the other input
                found = eager.run_in(loan, batch, {})
                if batch is example and not _alike(run.outputs.values(), found.outputs.values()):
                    return Problem(
                        "Python",
                        f"earlier calls change its result, and a graph keeps the first {_listed(run.remembered)}",
                        "The module keeps state from call to call. Hold that in a tensor, with `register_buffer`.",
                        (),
                    )
    return None


def stale(eager: Eager, run: Run, baked: Iterable[Site]) -> list[Site]:
    """The reads of numbers whose first values spoil a later result or buffer: on another input, or once trained."""
    answers = {site: run.reads[site] for site in baked if site.how not in TESTS}
    for batch in itertools.islice(samples.seconds(eager.call.examples()), 2 if answers else 0):
        with suppress(Exception):  # the module may refuse the other input
            if not _alike(_later(eager, run, batch, {}), _later(eager, run, batch, answers)):
                return list(answers)
    return []


def _later(eager: Eager, run: Run, batch: Sequence[Any], answers: Answers) -> list[Any]:
    with eager.borrowed() as loan, eager.call.running():
        eager.run_in(loan, eager.call.examples(), {})
        for x in (x for x in eager.call.module.parameters() if x.requires_grad and eager.training):
            x.data = x.data * 1.1 + 0.01
        outputs = eager.run_in(loan, batch, answers).outputs.values()
        return [*outputs, *(held[key].detach().clone() for held, key in eager.call.slots(sorted(run.changed)))]


def _alike(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
    return all(
        same_values(a, b)
        or (a.shape == b.shape and agree(array_from(a), array_from(b), allowance(array_from(a), 1e-4)).all())
        for a, b in zip(ours, theirs)
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
