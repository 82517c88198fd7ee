"""Python's branches on tensors. A graph holds one way through each, which is right only if the other adds nothing."""

from __future__ import annotations

import functools
from typing import Iterable, NamedTuple, Sequence

from ipu.compiler.importer.aten.tensors import array_from
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.pytorch.blame import agree, allowance
from ipu.compiler.importer.pytorch.watching import TESTS, Eager, Run, Runaway, Site, Tracker


class Branch(NamedTuple):
    """`answer` gives the example's results at every visit, with the most work. It is None if neither does."""

    answer: bool | None
    matters: bool  # the other answer gives other results, as opposed to the same or an exception
    is_open: bool  # both answers give the example's results, by other ops


def examine(eager: Eager, run: Run, sites: Iterable[Site]) -> dict[Site, Branch]:
    """Run the module each way at each of these tests."""
    branches, tracker = {}, functools.partial(Tracker, limit=10 * run.ops + 1000)
    for site in (site for site in sites if site.how in TESTS and not eager.call.meta):
        same, differs = {}, False
        for answer in (False, True):
            try:
                other = eager.run({site: answer}, tracker)
            except Exception as error:  # as from an assertion, which the graph leaves out
                differs |= isinstance(error, Runaway)
                continue
            if _alike(run, other):
                same[answer] = other.ops
            else:
                differs |= not (run.selects and other.ops < run.ops)  # it skips an expert that has no tokens
        is_open = len(same) == 2 and not run.selects
        branches[site] = Branch(max(same, key=same.__getitem__, default=None), differs, is_open)
    return branches


def _alike(run: Run, other: Run) -> bool:
    pairs = [
        (array_from(x), array_from(other.outputs[name])) for name, x in run.outputs.items() if name in other.outputs
    ]
    return run.outputs.keys() == other.outputs.keys() and all(
        a.shape == b.shape and agree(a, b, allowance(a, 1e-5)).all() for a, b in pairs
    )


def deciding(branches: dict[Site, Branch], agreed: Sequence[Run]) -> list[Site]:
    """The tests that change the result, unless the graph was right on an input that went the other way."""

    def is_cleared(site: Site, answer: bool | None) -> bool:
        return answer is not None and any(read.value != answer for run in agreed for read in run.reads.get(site, ()))

    return [site for site, branch in branches.items() if branch.matters and not is_cleared(site, branch.answer)]


def problem(sites: Iterable[Site], evidence: str = "") -> Problem:
    return Problem(
        "Python",
        f"it reads a tensor's value there, and the result depends on it, but a graph keeps the example's{evidence}",
        "Use torch.where or torch.cond for a branch, and leave a number in its tensor. If the value comes from an "
        "input that never changes, fix it with `constants=` or --constant.",
        tuple(sorted({site.line for site in sites})),
    )
