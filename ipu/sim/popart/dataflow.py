"""What a session is told about its tensors: TensorInfo, anchors and DataFlow."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import numpy as np

from ipu.builder.enums import Enum
from ipu.engine.errors import as_popart_exception, popart_exception, require
from ipu.ir.dtypes import Info, as_dtype


class TensorInfo:
    """TensorInfo(dtype, shape) or TensorInfo(array)."""

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], np.ndarray):
            args = (args[0].dtype, args[0].shape)
        if len(args) != 2:
            raise TypeError(f"TensorInfo takes (dtype, shape) or an array, not {args}")
        with as_popart_exception():
            self.info = Info(tuple(map(int, args[1])), as_dtype(getattr(args[0], "value", args[0])))

    def shape(self) -> list[int]:
        return list(self.info.shape)

    def data_type(self) -> str:
        name = self.info.dtype.name
        return {"float32": "FLOAT", "float64": "DOUBLE"}.get(name, name.upper())

    def data_type_lcase(self) -> str:
        return self.info.dtype.name


class InputShapeInfo:
    """Shapes for the inputs that a model leaves open."""

    def __init__(self) -> None:
        self.shapes: dict[str, Info] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        self.shapes[id] = info.info

    def has(self, id: str) -> bool:
        return id in self.shapes

    def get(self, id: str) -> TensorInfo:
        return TensorInfo(self.shapes[id].dtype, self.shapes[id].shape)


class InitType(Enum):
    NoInit, Zero = range(2)


class AnchorReturnTypeId(Enum):
    Final, EveryN, All, Sum = range(4)


class AnchorReturnType:
    def __init__(self, anchorReturnTypeString: str, returnPeriod: int | None = None) -> None:
        kinds = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
        if anchorReturnTypeString.lower() not in kinds:
            raise popart_exception(f"{anchorReturnTypeString!r} is not an anchor type: use All, EveryN, Final or Sum")
        self._id, self._period = kinds[anchorReturnTypeString.lower()], returnPeriod
        if self._id == AnchorReturnTypeId.EveryN:
            require(returnPeriod and returnPeriod > 0, "an EveryN anchor needs a return period above 0")
        else:
            require(returnPeriod is None, f"only an EveryN anchor has a return period, not {self._id.name}")

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        require(self._period, f"a {self._id.name} anchor has no return period")
        return self._period or 1


class DataFlow:
    """How many micro-batches one `run` takes, and which tensors come back."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] | None = None,
    ) -> None:
        anchors = anchorTensors if anchorIds is None else anchorIds
        if not isinstance(anchors, Mapping):
            anchors = dict.fromkeys(anchors, anchorReturnType or AnchorReturnType("All"))
        self._batches, self._anchors = batchesPerStep, dict(anchors)
        require(batchesPerStep > 0, f"batchesPerStep must be above 0, not {batchesPerStep}")
        for name, kind in self._anchors.items():
            if kind.id() == AnchorReturnTypeId.EveryN:
                require(
                    batchesPerStep % kind.rp() == 0,
                    f"The return period {kind.rp()} of {name!r} must divide batchesPerStep, {batchesPerStep}",
                )

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        require(id in self._anchors, f"{id!r} is not an anchor")
        return self._anchors[id]
