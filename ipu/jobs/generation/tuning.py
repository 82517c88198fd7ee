"""The tensor parallelism, IPUs and batch with which a language model generates fastest on a pod.

A plan of a whole model takes seconds. So shapes are ranked by their bytes and by plans of one and two layers, and
only the best are planned in full.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any, Iterator, NamedTuple

import numpy as np

from ipu.compiler import Plan, PlanError
from ipu.compiler.compilation import prepare
from ipu.compiler.planning.chips import DEFAULT_CHIP, Chip, find_chip
from ipu.compiler.planning.memory import ERROR, VERDICTS
from ipu.compiler.planning.plan import OverflowEstimate, size
from ipu.compiler.planning.report import duration
from ipu.compiler.planning.rounds import COPIES, most_bytes
from ipu.compiler.tuning.tuner import check_pod
from ipu.files import PathLike
from ipu.jobs.generation.program import layout_for, smaller
from ipu.jobs.published import Published
from ipu.models.transformer.cache import ring_length
from ipu.models.transformer.config import Config, decoder_config
from ipu.models.transformer.generation import ENTRIES, Layout, generation_graph
from ipu.models.transformer.shares import replicas_for
from ipu.sdk import TILES

BATCHES = (64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
_WORKING = 0.3  # of an IPU, a first guess at what its code and temporaries take
_MOST_PLANS, _ENOUGH = 7, 2


class Shape(NamedTuple):
    layout: Layout
    ipus: int  # of each replica

    @property
    def total_ipus(self) -> int:
        return self.ipus * self.layout.tensor_parallel


class Choice(NamedTuple):
    """A shape that has been planned in full. The pod holds `copies` generators of it, each with requests of its own."""

    layout: Layout
    ipus: int
    copies: int
    plan: Plan

    @property
    def token_seconds(self) -> float:
        return self.plan.entry_seconds["decode"]

    @property
    def tokens_per_second(self) -> float:
        return self.copies * self.layout.batch / self.token_seconds


def tune_generator(
    model: PathLike, *, pod: int, max_latency: float | None = None, chip: str | Chip | None = None, **asked: Any
) -> list[Choice]:
    """The best few, by tokens a second over the pod, and those that fit first. Only config.json is read.

    Args:
        max_latency: the most seconds from one token of a text to its next.
        asked: fields of a Layout. `batch` and `tensor_parallel` are searched unless given; `precision` is "float16".
    """
    files, chip = Published(model), find_chip(chip or DEFAULT_CHIP)
    check_pod(pod, chip)
    config = decoder_config(files.config, str(files.config_path))
    asked = {"precision": "float16", **{name: value for name, value in asked.items() if value is not None}}
    search = _Search(config, layout_for(config, **asked), set(asked), chip, max_latency or float("inf"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OverflowEstimate)
        found = search.run(pod)
    usable = [each for each in found if each.plan.fits and each.token_seconds <= search.latency]
    if not usable:
        raise search.refusal(pod, found)
    return sorted(usable, key=lambda each: (VERDICTS.index(each.plan.verdict), -each.tokens_per_second))


class _Search:
    def __init__(self, config: Config, layout: Layout, fixed: set[str], chip: Chip, latency: float) -> None:
        self._config, self._layout, self._chip, self.latency = config, layout, chip, latency
        self._batches = [layout.batch] if "batch" in fixed else BATCHES
        every = [2**power for power in range(replicas_for(config.heads).bit_length())]
        self._parts = [layout.tensor_parallel] if "tensor_parallel" in fixed else every
        self._rings = [ring_length(layer.window, layout.max_length, layout.chunk) for layer in config.layers]
        self._widest = config.layers[self._rings.index(max(self._rings))]
        self._prices: dict[Any, Any] = {}
        self._sketch = functools.lru_cache(maxsize=None)(self._sketched)

    def _plan(self, config: Config, layout: Layout, ipus: int | None) -> Plan:
        try:
            bundle = prepare(generation_graph(config, None, layout), ipus=ipus, chip=self._chip, prices=self._prices)
            return bundle.subgraph(ENTRIES).plan
        except PlanError as error:
            if error.plan is None:
                raise
            return error.plan

    def _sketched(self, layout: Layout) -> tuple[Plan, Plan]:
        one, two = (self._plan(self._config._replace(layers=(self._widest,) * n), layout, None) for n in (1, 2))
        return one, two

    def _seconds(self, layout: Layout) -> float:
        one, two = (plan.entry_seconds["decode"] for plan in self._sketch(layout))
        return one + (two - one) * (len(self._rings) - 1)

    def _bytes(self, layout: Layout) -> tuple[float, float, float]:
        """On one replica: the weights, the whole cache, and the largest of one layer."""
        sketches = [self._sketch(layout._replace(batch=batch)) for batch in (1, 2)]
        (one, two), (more_one, more_two) = ([plan.ipus[0].memory.weights for plan in pair] for pair in sketches)
        cache = (more_two - more_one) - (two - one)
        weights = one - cache + (two - one - cache) * (len(self._rings) - 1)
        return weights, layout.batch * cache * sum(self._rings) / max(self._rings), layout.batch * cache

    def _fill(self, shape: Shape) -> float:
        """Roughly, the share of each IPU that it needs."""
        weights, cache, largest = self._bytes(shape.layout)
        copied = max(largest, min(cache / shape.ipus, most_bytes(self._chip)))
        return ((weights + cache) / shape.ipus + COPIES * copied * (1 + ERROR)) / self._chip.memory + _WORKING

    def _shapes(self, pod: int) -> Iterator[list[Shape]]:
        """For each way to share out IPUs, every batch from the largest down."""
        most = min(pod, self._chip.max_ipus)
        for parts in self._parts:
            layouts = [self._layout._replace(tensor_parallel=parts, batch=batch) for batch in self._batches]
            for power in range((most // parts).bit_length()):
                yield [Shape(layout, 2**power) for layout in layouts]

    def _fastest(self, ways: list[list[Shape]], fullest: float) -> Shape | None:
        firsts = (
            next((x for x in way if self._fill(x) <= fullest and self._seconds(x.layout) <= self.latency), None)
            for way in ways
        )
        shapes = filter(None, firsts)
        return max(shapes, key=lambda x: x.layout.batch / self._seconds(x.layout) / x.total_ipus, default=None)

    def _choice(self, shape: Shape, pod: int) -> Choice:
        return Choice(*shape, pod // shape.total_ipus, self._plan(self._config, *shape))

    def _is_good(self, choice: Choice) -> bool:
        return choice.plan.verdict == "fits" and choice.token_seconds <= self.latency

    def run(self, pod: int) -> list[Choice]:
        """A shape that turns out not to fit rules out all that seem as full. One that is late, its larger batches."""
        ways, fullest = list(self._shapes(pod)), 1.1
        planned: dict[Shape, Choice] = {}
        good: list[Shape] = []
        leanest = min((way[-1] for way in ways), key=self._fill, default=None)
        while len(planned) < _MOST_PLANS and len(good) < _ENOUGH and (shape := self._fastest(ways, fullest)):
            choice = planned[shape] = self._choice(shape, pod)
            way = next(way for way in ways if shape in way)
            del way[: len(way) if self._is_good(choice) else way.index(shape) + 1]
            good += [shape] * self._is_good(choice)
            if choice.plan.verdict != "fits":
                excess = choice.plan.fullest.tile_range[1] * TILES / self._chip.memory - 1
                fullest = self._fill(shape) - np.clip(excess / 2, 0.01, 0.1)
        if leanest and not good and leanest not in planned and self._least_ipus(leanest.layout) <= leanest.total_ipus:
            planned[leanest] = self._choice(leanest, pod)
            good += [leanest] * self._is_good(planned[leanest])
        for best in good:  # the guess may have ruled out too much
            for batch in sorted(batch for batch in self._batches if batch > best.layout.batch):
                shape = Shape(best.layout._replace(batch=batch), best.ipus)
                planned[shape] = planned.get(shape) or self._choice(shape, pod)
                if not self._is_good(planned[shape]):
                    break
        return list(planned.values())

    def _least_ipus(self, layout: Layout) -> float:
        return sum(self._bytes(layout)[:2]) * layout.tensor_parallel / self._chip.memory

    def refusal(self, pod: int, found: list[Choice]) -> PlanError:
        chip, layout = self._chip, self._layout._replace(batch=self._batches[-1], tensor_parallel=self._parts[0])
        where = f"{pod} {chip.name} IPU{'s' * (pod > 1)}"
        if layout.tensor_parallel > min(pod, chip.max_ipus):
            return PlanError(f"{layout.tensor_parallel} replicas cannot work together on {where}.")
        if any(each.plan.fits for each in found):
            shapes = (way[-1] for way in self._shapes(pod) if self._fill(way[-1]) <= 1)
            times = [*(self._seconds(x.layout) for x in shapes), *(x.token_seconds for x in found if x.plan.fits)]
            reason = f"Nothing that fits {where} gives a token within {duration(self.latency)}."
            return PlanError(reason, advice=f"With the least batch it takes about {duration(min(times))}.")
        weights, cache = (nbytes * layout.tensor_parallel for nbytes in self._bytes(layout)[:2])
        larger = (pod << shift for shift in range(1, (chip.max_ipus // pod).bit_length()))
        enough = next((n for n in larger if min(self._fill(way[-1]) for way in self._shapes(n)) <= 1), None)
        remedies = [f"--pod {enough}"] * bool(enough) + smaller(layout, weights, min(pod, chip.max_ipus) * chip.memory)
        limit = f"No pod would do as it is, since one generator spans at most {chip.max_ipus} IPUs. " * (not enough)
        return PlanError(
            f"No configuration fits {where}, of {size(chip.memory)} each. The weights take {size(weights)} in "
            f"{layout.precision}, and the cache {size(cache)} for a batch of {layout.batch}.",
            advice=f"{limit}Try {'; or '.join(remedies) or 'a smaller model'}.",
        )
