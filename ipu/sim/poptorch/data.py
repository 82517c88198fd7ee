"""poptorch.DataLoader: each item holds all the micro-batches of one call."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import torch

from ipu.sim.poptorch.enums import DataLoaderMode
from ipu.sim.poptorch.errors import FailedAssertion, require
from ipu.sim.poptorch.options import Options


class _Joined:
    """A batch sampler whose batches are `count` of another's."""

    def __init__(self, batches: Any, count: int, drop_last: bool) -> None:
        self._groups = torch.utils.data.BatchSampler(batches, count, drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return ([index for batch in group for index in batch] for group in self._groups)

    def __len__(self) -> int:
        return len(self._groups)


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """The asynchronous modes give the same batches in the same order, so here all are synchronous."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Any = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        require(isinstance(options, Options), "A poptorch.DataLoader takes poptorch.Options first", FailedAssertion)
        count = options._take()
        if batch_sampler is not None:
            require(batch_size == 1 and not shuffle, "`batch_sampler` excludes `batch_size` and `shuffle`")
            batch_size = getattr(batch_sampler, "batch_size", 1)
        self.options, self.combinedBatchSize = options, batch_size and batch_size * count
        if batch_sampler is None:
            kwargs.update(batch_size=self.combinedBatchSize, shuffle=shuffle, drop_last=drop_last)
        else:
            kwargs.update(batch_sampler=_Joined(batch_sampler, count, drop_last))
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, num_workers=num_workers, persistent_workers=persistent, **kwargs)

    def terminate(self) -> None:
        """There is no worker of its own to stop."""
