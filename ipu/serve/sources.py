"""From what `ipu serve` is given to a loaded model."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any, Callable, Mapping

from ipu import compiler
from ipu.compiler.bundle import manifest
from ipu.data.yolo_layout import read_class_names
from ipu.errors import Error
from ipu.jobs.detector import DEFAULT_MODEL, Detector
from ipu.runtime import Device
from ipu.runtime.open_shapes import OpenModel
from ipu.serve.detection import ServedDetector
from ipu.serve.service import Served, Service
from ipu.serve.tensor_models import FixedModel, OpenOnnxModel

DEFAULT_BATCH = 8


def names_of(source: str) -> list[str]:
    """The model's name, and others that a client may use for it."""
    if source != "detect" and os.path.exists(source):
        path = Path(os.path.abspath(source))
        return [path.stem if path.is_file() else path.name, source]
    return [source, source.rpartition("/")[2]]


def load(service: Service, source: str, settings: Mapping[str, Any], flags: Mapping[str, str]) -> Served:
    """`flags` has the option for each of the `settings` that the user chose. One that has no effect is refused."""
    kind, loader = _loader(source)
    taken = list(inspect.signature(loader).parameters)[2:]
    for flag in (flag for name, flag in flags.items() if name not in taken):
        raise Error(f"{flag} does not apply to {kind}.")
    return loader(service, source, **{name: settings[name] for name in taken})


def _loader(source: str) -> tuple[str, Callable[..., Served]]:
    if source == "detect":
        return "the detector", _detector
    if os.path.isfile(source) or source.lower().endswith(".onnx"):
        return "an ONNX file", _onnx
    if os.path.exists(os.path.join(source, manifest.NAME)):
        return "a bundle", _bundle
    raise Error(f"{source} is not a bundle, an ONNX file, `detect`, a language model or Whisper.")


def _bundle(
    service: Service,
    source: str,
    subgraph: str | None,
    trust_ops: bool,
    device: str,
    ipus: int | str | None,
    replicas: int | None,
    precision: str,
) -> Served:
    bundle = compiler.load(source, trust_ops=trust_ops)
    if ipus is not None or precision not in ("float32", bundle.precision):
        replicas = replicas or bundle.plan.replicas
        bundle = compiler.compile(bundle, ipus=ipus, precision=precision, replicas=replicas)
    return FixedModel(service, bundle, Device(device), replicas, subgraph)


def _onnx(
    service: Service,
    source: str,
    shapes: Any,
    constants: Any,
    bounds: Any,
    batch: int | None,
    max_shapes: int,
    device: str,
    ipus: int | str | None,
    replicas: int | None,
    precision: str,
) -> Served:
    model = OpenModel(
        source, shapes, constants, bounds, ipus=ipus or "auto", precision=precision, replicas=replicas or 1
    )
    if model.fixed_shapes is None:
        return OpenOnnxModel(service, model, Device(device), replicas, batch or DEFAULT_BATCH, max_shapes)
    if batch:
        raise Error(f"--batch is for an open first axis, and the shapes of {source} are all fixed.")
    return FixedModel(service, model.compile(model.fixed_shapes), Device(device), replicas, original=model)


def _detector(
    service: Service,
    source: str,
    model: str | None,
    classes: Path | None,
    min_score: float,
    size: int | None,
    device: str,
    ipus: int | str | None,
    replicas: int | None,
    precision: str,
) -> Served:
    names = read_class_names(classes) if classes else None
    options: Any = {"size": size, "device": device, "ipus": ipus, "replicas": replicas or 1, "precision": precision}
    return ServedDetector(service, Detector(model or DEFAULT_MODEL, classes=names, **options), min_score)
