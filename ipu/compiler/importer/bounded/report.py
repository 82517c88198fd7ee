"""What a bounded model tells the host beside its results: their lengths, and whether the run has failed."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.tensor import emit
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.padded import Padded, Sizes, as_padded
from ipu.compiler.importer.bounded.sizes import MOST, Dim, Size
from ipu.compiler.importer.values import output_tensor
from ipu.ir.extents import Extents, Fault


class Report:
    def __init__(self) -> None:
        self.fault: Tensor | None = None  # the number of the first check that has failed so far, or MOST
        self.tensor: Tensor | None = None  # once it is closed, if there is anything to tell
        self._faults: dict[tuple[str, str], int] = {}
        self._outputs: dict[Any, Sequence[Dim]] = {}
        self._lengths: list[Size] = []
        self._assumed: list[tuple[str, Tensor]] = []

    def check(self, wrong: Dim | Tensor, kind: str, message: str) -> None:
        if isinstance(wrong, int) and not wrong:
            return
        code = self._faults.setdefault((kind, message), len(self._faults))
        fault = bF.where(wrong if isinstance(wrong, Tensor) else sizes.read(wrong) > 0, code, MOST)
        self.fault = fault if self.fault is None else bF.minimum(self.fault, fault)

    def output(self, value: Padded | Sizes) -> Tensor:
        """A tensor of its own, since two results may be one tensor cut to different lengths."""
        x = as_padded(value)
        tensor = emit("Identity", x.filled(0)) if x.tensor.size else output_tensor(x.plain)
        self._outputs.update({tensor.ir: x.dims} if x.open_axes else {})
        return tensor

    def close(self, assumed: Sequence[tuple[str, Any]]) -> None:
        """`assumed` pairs a message with whether Python would have read another size than the example's."""
        self._assumed = [(message, as_padded(x).tensor) for message, x in assumed if isinstance(x, (Sizes, Tensor))]
        self._lengths = list({d: None for dims in self._outputs.values() for d in dims if isinstance(d, Size)})
        items = [*map(sizes.read, self._lengths), *(bF.cast(wrong, "int32").reshape([]) for _, wrong in self._assumed)]
        if items or self.fault is not None:
            self.tensor = bF.stack([*items, bF.constant(MOST) if self.fault is None else self.fault])

    def extents(self, sites: Mapping[str, Sequence[int]]) -> Extents | None:
        lengths = {
            value.name: [self._lengths.index(dim) if isinstance(dim, Size) else None for dim in dims]
            for value, dims in self._outputs.items()
        }
        faults = [Fault(-1, code, *fault) for fault, code in self._faults.items()]
        faults += [Fault(slot, 1, "python", text) for slot, (text, _) in enumerate(self._assumed, len(self._lengths))]
        return None if self.tensor is None else Extents(self.tensor.ir.name, lengths, faults, sites)
