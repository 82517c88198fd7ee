"""poptorch.DataLoader: each item holds all the micro-batches of one call."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator

import torch

from ipu.sim.poptorch._utils import combine_batch_tensors_gen
from ipu.sim.poptorch.enums import DataLoaderMode, SharingStrategy
from ipu.sim.poptorch.errors import FailedAssertion, require
from ipu.sim.poptorch.options import Options
from ipu.sim.poptorch.structures import rebuilt, tensors_in


def _joined(batches: Iterator[Any], count: int, drop_last: bool) -> Iterator[Any]:
    """Each batch of a sampler is collated alone, and `count` of them make a call's."""
    while (group := list(itertools.islice(batches, count))) and (len(group) == count or not drop_last):
        yield rebuilt(group[0], combine_batch_tensors_gen(list(map(tensors_in, group))))


class _Share(torch.utils.data.Sampler):  # type: ignore[misc]
    """The indices of one process: a run of them, as in PopTorch, out of an order that all processes share."""

    def __init__(self, size: int, options: Options, step: int, shuffle: bool, drop_last: bool) -> None:
        index, count = options.Distributed.processId, options.Distributed.numProcesses
        shares = [size // count + (size % count > n) for n in range(count)]
        shares = [size // (step * count) * step] * count if drop_last else shares
        self._size, self._part = size, slice(sum(shares[:index]), sum(shares[: index + 1]))
        self._generator = torch.Generator().manual_seed(options.random_seed) if shuffle else None

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self._size, generator=self._generator).tolist() if self._generator else range(self._size)
        return iter(order[self._part])

    def __len__(self) -> int:
        return self._part.stop - self._part.start


class AsynchronousDataAccessor:
    """Gives a data set's items in their order, so here it needs no process of its own."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader):
            require(
                dataset._mode == DataLoaderMode.Sync,
                "The DataLoader already uses an AsynchronousDataAccessor internally. Use it, or DataLoaderMode.Sync.",
            )
            require(
                dataset.drop_last or rebatched_size or dataset.batch_size in (None, 1),
                "The 'drop_last=False' option from the DataLoader only works if 'rebatched_size' is specified too.",
                FailedAssertion,
            )
        require(
            rebatched_size is None or rebatched_size > 1,
            "rebatched_size must be None or greater than 1",
            FailedAssertion,
        )
        self._dataset, self.rebatched_size = dataset, rebatched_size
        self._items: Iterator[Any] = iter(())

    def __len__(self) -> int:
        count = len(self._dataset)
        return count * self._dataset.batch_size // self.rebatched_size if self.rebatched_size else count

    def __iter__(self) -> AsynchronousDataAccessor:
        dataset = self._dataset
        items = iter(dataset) if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))
        drop_last = getattr(dataset, "drop_last", False)
        self._items = _rebatched(items, self.rebatched_size, drop_last) if self.rebatched_size else items
        return self

    def __next__(self) -> Any:
        return next(self._items)

    def terminate(self) -> None:
        self._items = iter(())


def _rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    held: list[torch.Tensor] = []
    for batch in batches:
        held = [torch.cat(pair) for pair in zip(held, tensors_in(batch))] or tensors_in(batch)
        while len(held[0]) >= size:
            yield rebuilt(batch, (x[:size] for x in held))
            held = [x[size:] for x in held]
    if held and len(held[0]) and not drop_last:
        yield rebuilt(batch, iter(held))


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """The asynchronous modes give the same batches in the same order, so here none has a process of its own."""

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
        self._mode, self._rebatches, self._drops = mode, False, drop_last
        self._joins = 1 if batch_sampler is None else count
        iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            require(
                batch_sampler is None,
                "`batch_sampler` option is mutually exclusive with auto_distributed_partitioning=True.",
            )
            require(not iterable, "auto_distributed_partitioning not supported for IterableDataset", FailedAssertion)
            require(
                batch_size, "batch_size=None not allowed when using auto_distributed_partitioning.", FailedAssertion
            )
            require(
                not shuffle or options.random_seed is not None,
                "When using auto_distributed_partitioning you must set poptorch.Options.randomSeed() to ensure that "
                "tensors are in the same order in all processes.",
                FailedAssertion,
            )
            require("sampler" not in kwargs, "With a sampler, set auto_distributed_partitioning=False")
            share = _Share(len(dataset), options, self.combinedBatchSize or 1, bool(shuffle), drop_last)
            kwargs["sampler"], shuffle = share, None
        rebatches = mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and not drop_last)
        if rebatches and iterable and batch_size:  # the last rows of each worker are joined to the others'
            self._rebatches = True
            kwargs.update(batch_size=rebatched_worker_size or self.combinedBatchSize)
        elif batch_sampler is None:
            kwargs.update(batch_size=self.combinedBatchSize, shuffle=shuffle, drop_last=drop_last)
        else:
            kwargs.update(batch_sampler=batch_sampler)
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, num_workers=num_workers, persistent_workers=persistent, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        if self._joins > 1:
            return _joined(batches, self._joins, self._drops)
        return _rebatched(batches, self.combinedBatchSize or 1, self._drops) if self._rebatches else batches

    def __len__(self) -> int:
        size, step = (
            (len(self.dataset), self.combinedBatchSize or 1) if self._rebatches else (super().__len__(), self._joins)
        )
        whole, rest = divmod(size, step)
        return whole + bool(rest and not self._drops)

    def terminate(self) -> None:
        """There is no worker of its own to stop."""
