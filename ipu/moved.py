"""Released import paths that have moved. Each still imports, and gives what is now elsewhere."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_GRADIENTS = {
    "composite": "recurrent",
    "spatial": "windows",
    **dict.fromkeys(["elementwise", "indexing", "nn"], "common"),
}
_PLANNING = "chips plan planner report search stages".split()
_POPART = (
    "builder checks collectives dataflow devices optimizers options pipelines session stepio training updates".split()
)
_SIMULATION = "graphcore_ops randomness spatial_ops training_ops translate".split()
# Each old module, to the modules that now hold its names.
MOVED: dict[str, list[str]] = {
    "ipu.builder.dtypes": ["ipu.ir.dtypes"],
    "ipu.builder.ir": ["ipu.ir.flat", "ipu.ir.graph", "ipu.ir.serde"],
    "ipu.builder.loading": ["ipu.sim.popart.loading", "ipu.ir.serde"],
    "ipu.builder.popart_ops": ["ipu.ir.record", "ipu.builder.opsets"],
    **{f"ipu.builder.autodiff.{old}": [f"ipu.builder.records.{new}"] for old, new in _GRADIENTS.items()},
    "ipu.builder.inference": ["ipu.ir.inference"],
    "ipu.builder.inference.core": ["ipu.ir.inference", "ipu.builder.records.common"],
    "ipu.builder.inference.graphcore_rules": ["ipu.builder.records.indexing"],
    "ipu.builder.inference.onnx_rules": ["ipu.builder.records.common"],
    **{f"ipu.compiler.{name}": [f"ipu.compiler.bundle.{name}"] for name in ("manifest", "storage")},
    **{f"ipu.compiler.{name}": [f"ipu.compiler.planning.{name}"] for name in _PLANNING},
    "ipu.compiler.workload": [f"ipu.compiler.planning.{name}" for name in ("workload", "memory", "table")],
    "ipu.compiler.costs": ["ipu.builder.records.costs", "ipu.ir.record"],
    "ipu.compiler.ranges": ["ipu.builder.records.ranges", "ipu.ir.record"],
    "ipu.compiler.placement": ["ipu.compiler.passes.distribute"],
    "ipu.compiler.precision": ["ipu.compiler.passes.float16"],
    "ipu.runtime.graph_training": ["ipu.runtime.training"],
    "ipu.runtime.host": ["ipu.runtime.entries"],
    **{f"ipu.sim.{name}": [f"ipu.sim.popart.{name}"] for name in _POPART},
    "ipu.sim.engine": ["ipu.engine"],
    "ipu.sim.errors": ["ipu.engine.errors"],
    **{f"ipu.sim.{name}": ["ipu.builder.records.simulation"] for name in _SIMULATION},
    "ipu.models.detection_job": ["ipu.jobs.detection"],
    "ipu.models.detector": ["ipu.jobs.detector"],
    "ipu.models.drawing": ["ipu.jobs.drawing"],
    "ipu.models.faster_rcnn.model": ["ipu.models.faster_rcnn.detector", "ipu.jobs.model_files"],
    "ipu.models.journal": ["ipu.jobs.journal"],
    "ipu.models.packing": ["ipu.jobs.packing"],
    "ipu.models.pth": ["ipu.weights.pth"],
    "ipu.models.schema": ["ipu.jobs.validation"],
    "ipu.models.scoring": ["ipu.jobs.scoring"],
    "ipu.models.training": ["ipu.jobs.training"],
    "ipu.models.training.batches": ["ipu.jobs.training.batches"],
    "ipu.models.training.checkpoints": ["ipu.jobs.training.checkpoints"],
    "ipu.models.training.config": ["ipu.jobs.training.config"],
    "ipu.models.training.evaluation": ["ipu.jobs.training.evaluation"],
    "ipu.models.training.events": ["ipu.jobs.training.events"],
    "ipu.models.training.run": ["ipu.jobs.training.run"],
    "ipu.models.training.shapes": ["ipu.jobs.training.shapes"],
    "ipu.models.weights": ["ipu.weights.loading", "ipu.weights.hub"],
}


class _Finder:
    """Last among Python's finders, so it is asked only for what is not on disk."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(old.startswith(f"{name}.") for old in MOVED)
        return ModuleSpec(name, self, is_package=is_package) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(name) for name in MOVED[module.__name__]]
        if len(homes) == 1 and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = homes[0]  # the very module, so that setting an attribute works too
            return
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Finder())
