"""Gathering requests of any size into the steps that a program was compiled for."""

from __future__ import annotations

import time
from typing import Hashable, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.serve.program import Program, rows_of
from ipu.serve.service import Service
from ipu.serve.worker import Job, Worker


class Rows(Job):
    """One request. If the program cannot be run by rows, the whole of it counts as one.

    Attributes:
        company: equal for jobs that may share a micro-batch, which has one value of each input without rows.
    """

    def __init__(self, program: Program, arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        layout, self.program, self.arrays = program.layout, program, arrays
        self.count = next((arrays[name].shape[axis] for name, axis in layout.inputs.items()), 1)
        common = tuple(arrays[name].tobytes() for name in program.inputs if layout.mixes and name not in layout.inputs)
        self.company: Hashable = common if layout.mixes else object()
        self.taken = 0
        self.results = {name: np.empty(*program.result(name, self.count)) for name in layout.outputs}


class Part(NamedTuple):
    job: Rows
    start: int
    length: int


Step = Sequence[Sequence[Part]]  # its micro-batches


def packed(jobs: Sequence[Rows], size: int, batches: int) -> Step:
    """The jobs' next rows, in at most `batches` micro-batches of `size`."""
    step: list[list[Part]] = []
    unfilled: dict[Hashable, tuple[list[Part], int]] = {}
    for job in jobs:
        start = job.taken
        while start < job.count and (job.company in unfilled or len(step) < batches):
            parts, room = unfilled.pop(job.company, ([], size))
            if not parts:
                step.append(parts)
            count = min(room, job.count - start)
            parts.append(Part(job, start, count))
            start += count
            if count < room:
                unfilled[job.company] = parts, room - count
    return step


def _feeds(parts: Sequence[Part]) -> dict[str, np.ndarray]:
    """Padded with the last row, which unlike zeros is known to be valid input."""
    job, start, count = parts[-1]
    layout, feeds = job.program.layout, dict(job.arrays)
    padding = layout.size - sum(part.length for part in parts)
    for name, axis in layout.inputs.items():
        pieces = [rows_of(part.job.arrays[name], axis, part.start, part.length) for part in parts]
        last = rows_of(job.arrays[name], axis, start + count - 1, 1)
        feeds[name] = np.concatenate([*pieces, last.repeat(padding, axis)], axis)
    return feeds


def _deliver(parts: Sequence[Part], results: Mapping[str, np.ndarray]) -> None:
    place = 0
    for job, start, count in parts:
        for name, array in results.items():
            axis = job.program.layout.outputs.get(name)
            if axis is None:
                job.results[name] = array
            else:
                rows_of(job.results[name], axis, start, count)[...] = rows_of(array, axis, place, count)
        place, job.taken = place + count, start + count
        if job.taken == job.count:
            job.finish(job.results)


class Batcher(Worker[Rows]):
    """A step that is not full waits for a lull in the requests: `min_wait` without a new one.

    Clients that have just been answered tend to ask again. Without waiting for them, they would settle into two
    groups that each fill half a step. So while fewer requests are there than at the last step, the lull must last a
    quarter of that step's time. The whole wait is never longer than that step, or `min_wait`, nor than `max_wait`.
    """

    def __init__(self, service: Service) -> None:
        self._expected, self._last_step, self._free_since = 0, 0.0, 0.0
        self._gathering: Program | None = None  # whose step waits, with `_room` for more rows
        self._room = 0
        super().__init__(service)

    def turn(self) -> None:
        jobs = list(dict.fromkeys(part.job for parts in self._gathered() for part in parts))
        self.started(job for job in jobs if not job.taken)
        start = time.monotonic()
        self.isolating(jobs, self._run)
        self._free_since = time.monotonic()
        self._last_step = self._free_since - start
        with self._changed:  # what is left of a large request goes behind the others
            self._jobs.sort(key=set(jobs).__contains__)

    def _gathered(self) -> Step:
        with self._changed:
            while jobs := self.pending():
                program, layout = jobs[0].program, jobs[0].program.layout
                same = [job for job in jobs if job.program is program]
                step = packed(same, layout.size, program.batches)
                room = layout.size * program.batches - sum(part.length for parts in step for part in parts)
                is_full = not room if layout.mixes else len(step) == program.batches
                wait = self._due(same, are_all=len(same) == len(jobs)) - time.monotonic()
                if is_full or wait <= 0:
                    return step
                self._gathering, self._room = program if layout.mixes else None, room
                self._changed.wait(wait)
                self._gathering = None
        return []

    def wakes(self, job: Rows) -> bool:
        """Not for one that only adds to the step, since a switch of threads is dear."""
        self._room -= job.count
        return job.program is not self._gathering or self._room <= 0 or len(self._jobs) == self._expected

    def _due(self, jobs: Sequence[Rows], are_all: bool) -> float:
        """When these jobs stop waiting. Nobody is expected back while another program has work."""
        service, arrivals = self.service, [job.arrived for job in jobs]
        start, lull = min(arrivals), service.min_wait
        # A lone request has been waiting while it was read.
        last = service.last_taken if service.taken == 1 else max(arrivals)
        if are_all and len(jobs) < self._expected:
            start, last = max(start, self._free_since), max(last, self._free_since)
            lull = max(lull, self._last_step / 4)
        return min(last + lull, start + min(max(service.min_wait, self._last_step), service.max_wait))

    def _run(self, jobs: Sequence[Rows]) -> None:
        program = jobs[0].program
        step = packed(jobs, program.layout.size, program.batches)
        with self.metrics.steps.time():
            results = program.run([_feeds(parts) for parts in step])
        rows = sum(part.length for parts in step for part in parts)
        self.metrics.batches.inc(len(step))
        self.metrics.rows.inc(rows)
        self.metrics.padding.inc(program.layout.size * program.batches - rows)
        self._expected = len(self.pending())
        for parts, arrays in zip(step, results):
            _deliver(parts, arrays)
