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
from ipu.jobs.generation import Generator, is_language_model
from ipu.jobs.transcription import Transcriber, is_speech_model
from ipu.runtime import Device
from ipu.runtime.open_shapes import OpenModel
from ipu.serve.detection import ServedDetector
from ipu.serve.language import ServedGenerator
from ipu.serve.service import Served, Service
from ipu.serve.speech import ServedTranscriber
from ipu.serve.tensor_models import FixedModel, OpenOnnxModel
from ipu.weights.hub import fetch, read_config

DEFAULT_BATCH = 8
_BYTES_AN_HOUR = 3600 * 16000 * 4  # of decoded sound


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
    if is_language_model(source):
        return "a language model", _language
    if is_speech_model(source):
        return "Whisper", _speech
    if manifest.is_bundle(source):
        return "a bundle", _bundle
    config = fetch(source, "config.json")  # which says why, if it cannot
    raise Error(
        f"{source} is a {read_config(config).get('model_type')!r} model, and not a language model or Whisper that is "
        "known here. Serve an ONNX file or a bundle of it, or `detect --model` if it is a detector."
    )


def _bundle(
    service: Service,
    source: str,
    subgraph: str | None,
    trust_ops: bool,
    device: str,
    ipus: int | str | None,
    replicas: int | None,
    precision: str | None,
) -> Served:
    bundle, precision = compiler.load(source, trust_ops=trust_ops), precision or "float32"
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
    precision: str | None,
) -> Served:
    options: Any = {"ipus": ipus or "auto", "precision": precision or "float32", "replicas": replicas or 1}
    model = OpenModel(source, shapes, constants, bounds, **options)
    if model.fixed_shapes is None:
        return OpenOnnxModel(
            service, model, Device(device, one_size=True), replicas, batch or DEFAULT_BATCH, max_shapes
        )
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
    precision: str | None,
) -> Served:
    names = read_class_names(classes) if classes else None
    options: Any = {"size": size, "device": device, "ipus": ipus, "replicas": replicas or 1}
    detector = Detector(model or DEFAULT_MODEL, classes=names, precision=precision or "float32", **options)
    return ServedDetector(service, detector, min_score)


def _language(
    service: Service,
    source: str,
    max_length: int | None,
    batch: int | None,
    device: str,
    ipus: int | str | None,
    tensor_parallel: int | None,
    precision: str | None,
) -> Served:
    batch = batch if manifest.is_bundle(source) else batch or DEFAULT_BATCH
    options: Any = {"device": device, "ipus": ipus or "auto", "tensor_parallel": tensor_parallel}
    return ServedGenerator(
        service, Generator(source, max_length=max_length, batch=batch, precision=precision, **options)
    )


def _speech(
    service: Service,
    source: str,
    batch: int | None,
    device: str,
    ipus: int | str | None,
    tensor_parallel: int | None,
    precision: str | None,
) -> Served:
    options: Any = {"device": device, "ipus": ipus or "auto", "tensor_parallel": tensor_parallel}
    hours = service.max_result / _BYTES_AN_HOUR
    return ServedTranscriber(service, Transcriber(source, batch=batch, precision=precision, max_hours=hours, **options))
