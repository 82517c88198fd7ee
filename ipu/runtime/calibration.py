"""Our estimates for single layers, beside those of the SDK's compiler.

The report is read as Graphcore's own tools read it: `tile.memory` as in graphcore/popliner, and the cycles of a program
that has not run as in graphcore/ipu_tensorflow_addons (keras/experimental/auto_pipeline/utils/pva_utils.py).
"""

from __future__ import annotations

import importlib
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

from ipu import builder as bF
from ipu.compiler import compile
from ipu.compiler.planning.chips import CHIPS
from ipu.errors import DeviceError
from ipu.runtime.device import Device
from ipu.runtime.executable import Executable
from ipu.sdk import TILES, enabled

_CHIP = "gc200"  # cycles and bytes are the same on a Bow


def _input(*shape: int) -> bF.Tensor:
    return bF.placeholder("float16", shape)


def _weight(*shape: int) -> bF.Tensor:
    """Random, so that the compiler cannot store it in less."""
    return bF.variable(np.random.default_rng(0).random(shape, np.float32).astype(np.float16))


def _with_gradients(layer: Callable[..., bF.Tensor], *inputs: bF.Tensor) -> list[bF.Tensor]:
    y = layer(*inputs)
    return [y, *bF.gradients(y, list(inputs), _input(*y.shape))]


_conv = partial(bF.conv, padding=1)
# None is large enough to need a loop, whose steps a report lists once however often they run.
LAYERS: dict[str, Callable[[], Any]] = {
    "ReLU of 1 element": lambda: bF.relu(_input(1)),
    "GELU 512x4096": lambda: bF.gelu(_input(512, 4096)),
    "product 1x2048x2048": lambda: _input(1, 2048) @ _weight(2048, 2048),
    "product 512x1024x4096": lambda: _input(512, 1024) @ _weight(1024, 4096),
    "product 384x768x768, gradients": lambda: _with_gradients(bF.matmul, _input(384, 768), _weight(768, 768)),
    "16 products 384x64x384": lambda: _input(16, 384, 64) @ _input(16, 64, 384),
    "conv 7x7/2, 3 to 64": lambda: bF.conv(_input(4, 3, 224, 224), _weight(64, 3, 7, 7), stride=2, padding=3),
    "conv 1x1, 256 to 1024": lambda: bF.conv(_input(8, 256, 14, 14), _weight(1024, 256, 1, 1)),
    "conv 3x3, 128, gradients": lambda: _with_gradients(_conv, _input(4, 128, 28, 28), _weight(128, 128, 3, 3)),
    "depthwise 3x3, 256": lambda: _conv(_input(4, 256, 28, 28), _weight(256, 1, 3, 3), groups=256),
    "max pool 3x3/2": lambda: bF.max_pool(_input(4, 64, 112, 112), 3, stride=2, padding=1),
    "gather 1024 of 8192x768": lambda: bF.gather(_weight(8192, 768), bF.placeholder("int32", [1024])),
    "layer norm 1024x1024": lambda: bF.layer_norm(_input(1024, 1024), _weight(1024), _weight(1024)),
    "softmax 6144x384": lambda: bF.softmax(_input(6144, 384)),
    "sum over 4096 of 1024": lambda: _input(4096, 1024).sum(0),
    "top 1000 of 20000": lambda: bF.topk(_input(20000), 1000),
}


class Comparison(NamedTuple):
    layer: str
    cycles: int
    tile_bytes: int  # on the fullest tile
    poplar_cycles: int | None = None
    poplar_tile_bytes: int | None = None
    error: str = ""


class _Profiled(Executable):
    folder: str

    def options(self) -> Any:
        options = super().options()
        options.enableEngineCaching = False  # a program from the cache is not compiled, and so not profiled
        options.engineOptions["autoReport.directory"] = self.folder
        for name in ("autoReport.outputGraphProfile", "debug.retainDebugInformation", "profiler.includeCycleEstimates"):
            options.engineOptions[name] = "true"
        return options


def comparer() -> Callable[[str], Comparison]:
    """A function from a name in LAYERS to its figures. It compiles for an offline target, and needs no IPU."""
    if not enabled():
        raise DeviceError("Calibrating needs Poplar's compiler, and the SDK is not enabled. Run `source <sdk>/enable`.")
    device = Device("ipu")
    try:
        pva = importlib.import_module("pva")
    except ImportError as error:
        raise DeviceError(
            f"Poplar's reports are read with its `pva` library, and importing that failed: {error}. "
            "Source enable.sh in the SDK's poplar-* folder, with the Python that the SDK was built for."
        ) from error
    return partial(_compare, device, pva)


def _compare(device: Device, pva: Any, name: str) -> Comparison:
    with bF.Graph() as graph:
        fetches = LAYERS[name]()
    bundle = compile(graph, fetches, chip=_CHIP)
    cycles = bundle.plan.stages[0].compute_seconds * CHIPS[_CHIP].clock
    ours = Comparison(name, round(cycles), round(bundle.plan.ipus[0].memory.total / TILES))
    executable = _Profiled(bundle.subgraph("default"), device)
    with tempfile.TemporaryDirectory() as executable.folder:
        try:
            target = device.popart.DeviceManager().createOfflineIPUDevice({"numIPUs": 1, "ipuVersion": "ipu2"})
            executable.create(target).prepareDevice()
            profiles = list(Path(executable.folder).rglob("profile.pop"))  # Poplar may add a folder for the engine
            if not profiles:
                return ours._replace(error="Poplar wrote no profile. Unset POPLAR_ENGINE_OPTIONS, which may move it.")
            report = pva.openReport(str(profiles[0])).compilation
            return ours._replace(
                poplar_cycles=sum(_cycles(step.program, pva.Program.Type) for step in report.livenessProgramSteps),
                poplar_tile_bytes=max(t.memory.alwaysLiveBytes + t.memory.notAlwaysLiveBytes for t in report.tiles),
            )
        except Exception as error:  # one of the SDK's; the other layers may still tell something
            return ours._replace(error=f"{type(error).__name__}: {error}")


def _cycles(program: Any, types: Any) -> int:
    """Of the slowest tile. Host streams are left out, as they are from ours."""
    if program.type == types.OnTileExecute:
        return max(program.computeset.estimatedCyclesByTile, default=0)
    return max(program.estimatedCyclesByTile, default=0) if program.type == types.DoExchange else 0
