"""Placing ops on IPUs, and a session over all that the builder holds."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from ipu.sim import popart
from ipu.sim.bf import basic_func as bF
from ipu.sim.bf.tensors import TTensor

_ATTRIBUTES = {"Gradient___": "grad", "Accl___": "accl", "Accl1___": "accl1", "Accl2___": "accl2"}


def add_aux_vars_to_tensor(tensor: Any, prefixes: Iterable[str]) -> None:
    """Have a session that returns the tensor also fetch these, into its `grad`, `accl`, `accl1` or `accl2`."""
    tensor.aux_vars = {*getattr(tensor, "aux_vars", ()), *prefixes}
    if not tensor.aux_vars <= _ATTRIBUTES.keys():
        raise NotImplementedError(f"The prefixes are {', '.join(_ATTRIBUTES)}, not {sorted(tensor.aux_vars)}")


class DeviceScope(ExitStack):
    """`with DeviceScope("1_2"):` is IPU 1 and pipeline stage 2. Without a stage, it is stage 0."""

    IPUCount = 0  # the highest IPU so far

    def __init__(self, pattern: str) -> None:
        super().__init__()
        self.pattern = pattern

    def __enter__(self) -> DeviceScope:
        ipu, _, stage = self.pattern.partition("_")
        if not (ipu.isdigit() and (stage or "0").isdigit()):
            raise RuntimeError(f"A device is 'IPU' or 'IPU_STAGE', such as '1_2', not {self.pattern!r}")
        DeviceScope.IPUCount = max(DeviceScope.IPUCount, int(ipu))
        self.enter_context(bF.get_builder().virtualGraph(int(ipu)))
        self.enter_context(bF.get_builder().pipelineStage(int(stage or 0)))
        return self


def _tensors(nested: Any) -> Iterator[TTensor]:
    if isinstance(nested, TTensor):
        yield nested
    elif isinstance(nested, (dict, list, tuple)):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors(item)


class Session:
    """Compiles at once. With an optimizer and a loss, it trains."""

    def __init__(self, outputs: Any, optimizer: bF.SGD | None = None, loss: Any = None) -> None:
        self.outputs, self.output_tensors = outputs, list(_tensors(outputs))
        self._places = [
            (prefix + x.name, x, _ATTRIBUTES.get(prefix, "data"))
            for x in self.output_tensors
            for prefix in ("", *getattr(x, "aux_vars", ()))
        ]
        self.device_iterations, self.options = bF.get_batch_size(), bF.get_options()
        anchors = [name for name, _, _ in self._places]
        self.dataFlow = popart.DataFlow(self.device_iterations, anchors, bF.get_anchor_return_type())
        self.proto, manager = bF.get_builder().getModelProto(), popart.DeviceManager()
        ipus = 2 ** ((DeviceScope.IPUCount + 1) * bF.get_replication_factor() - 1).bit_length()
        on_cpu = bF.get_device_type() == "cpu"
        self.deviceInfo = manager.createCpuDevice() if on_cpu else manager.acquireAvailableDevice(ipus)
        training = () if optimizer is None else (loss.name, optimizer.gc_optimizer)
        kind: Any = popart.TrainingSession if training else popart.InferenceSession
        self.session = kind(self.proto, self.dataFlow, *training, self.deviceInfo, userOptions=self.options)
        self.session.prepareDevice()
        self.session.setRandomSeed(bF.get_seed())
        self.session.weightsFromHost()
        self.anchors = self.session.initAnchorArrays()

    def run(self, feed_dict: Mapping[TTensor, Any] | None = None) -> Any:
        """Returns `outputs`, whose tensors now hold arrays that the next run writes over."""
        if self.device_iterations > 1:
            raise NotImplementedError("Session.run takes one device iteration. Call set_batch(1).")
        inputs = {x.name: np.ascontiguousarray(array) for x, array in (feed_dict or {}).items()}
        self.session.run(popart.PyStepIO(inputs, self.anchors))
        for name, tensor, attribute in self._places:
            setattr(tensor, attribute, self.anchors[name])
        return self.outputs

    def save_model(self, path: str) -> None:
        self.session.modelToHost(path)
