"""InferenceSession: ONNX Runtime's interface, over a Session for each shape."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from ipu.compiler.importer.problems import UnsupportedModel
from ipu.errors import CompileError, DataError, ShapeError
from ipu.files import PathLike
from ipu.ir.dtypes import convert
from ipu.runtime.device import Device, is_fault_of_input
from ipu.runtime.open_shapes import MAX_SHAPES, OpenModel, Port, Recent, depends_on_data
from ipu.runtime.ort_types import (
    Fail,
    InvalidArgument,
    InvalidProtobuf,
    IOBinding,
    MissingInput,
    ModelMetadata,
    NodeArg,
    NoSuchFile,
    ort_value,
    type_name,
)
from ipu.runtime.session import Session

PROVIDER = "IPUExecutionProvider"
_MOST_SIZES = 8  # elements of an input that may be a shape, scales or the like


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`, with the model's own names and dtypes. Threads may share one.

    A model is compiled for each shape of its inputs, when it first sees it. If an input's value decides a shape, it
    is compiled for each such value too.

    Args:
        path_or_bytes: an ONNX file, or its contents.
        sess_options, providers, provider_options: accepted, and without effect. They tune ONNX Runtime's own back ends.
        device, ipus, precision: as for `ipu.Session`.
        max_shapes: how many programs to keep. The one that was used longest ago makes room.
        bounds: as for `ipu.compile`.
    """

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        device: str | Device = "auto",
        ipus: int | str | None = "auto",
        precision: str = "float32",
        max_shapes: int = MAX_SHAPES,
        bounds: Mapping[str, int] | None = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
        read_config_from_model: Any = None,
    ) -> None:
        self._sessions: Recent[Session] = Recent(max_shapes)
        self._options = sess_options or onnxruntime.SessionOptions()
        self._model = _open(path_or_bytes, bounds=bounds, ipus=ipus, precision=precision)
        self._device = device if isinstance(device, Device) else Device(device)
        self._owns_device = self._device is not device
        self._settled: tuple[str, ...] = ()  # the inputs whose values are compiled in
        shapes = self._model.fixed_shapes
        if shapes is not None:
            try:
                self._sessions.get((*map(tuple, shapes.values()),), lambda: self._start(self._model.compile(shapes)))
            except (CompileError, ShapeError) as error:
                if not _needs_values(error):
                    raise Fail(str(error)) from error

    def _start(self, bundle: Any) -> Session:
        return Session(bundle, device=self._device, batches_per_step=1)

    def get_inputs(self) -> list[NodeArg]:
        """The name, type and shape of each input."""
        return [NodeArg.of(*item) for item in self._model.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        """The name, type and shape of each output."""
        return [NodeArg.of(*item) for item in self._model.outputs.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None, since weights are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of itself."""
        return ModelMetadata.of(self._model.proto)

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {"device": self._device.kind}}

    def get_session_options(self) -> Any:
        return self._options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """The model stays on its device."""

    def disable_fallback(self) -> None:
        """Nothing falls back to the CPU in any case."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """These outputs, or all of them. An input is an array of the model's dtype, a list or an OrtValue."""
        model = self._model
        if isinstance(output_names, str):
            raise TypeError(f"output_names is a list of names, such as [{output_names!r}], or None.")
        names = list(output_names or model.outputs)
        if missing := [name for name in model.inputs if name not in input_feed]:
            raise MissingInput(f"The inputs {missing} are missing from the feed, which has {list(input_feed)}.")
        for side, given, known in (("input", input_feed, model.inputs), ("output", names, model.outputs)):
            for name in (name for name in given if name not in known):
                raise InvalidArgument(f"Invalid {side} name: {name}. The model has {list(known)}.")
        if getattr(run_options, "terminate", False):
            raise Fail("The run did not start, since its RunOptions have `terminate` set.")
        arrays = {name: _checked(name, input_feed[name], port) for name, port in model.inputs.items()}
        session, settled = self._session(arrays)
        try:
            results = session.run(
                {k: convert(x, what=f"The input {k!r}") for k, x in arrays.items() if k not in settled}
            )
        except Exception as error:
            if is_fault_of_input(error):
                raise InvalidArgument(str(error)) from error
            raise
        return [model.outputs[name].holding(results[name]) for name in names]

    def _session(self, arrays: Mapping[str, np.ndarray]) -> tuple[Session, Sequence[str]]:
        """With the inputs that it has as constants."""
        shapes, settled = {name: array.shape for name, array in arrays.items()}, self._settled

        def compiled(names: Sequence[str]) -> Any:
            return self._model.compile(shapes, {name: arrays[name] for name in names})

        try:
            key = (*shapes.values(), *((name, arrays[name].tobytes()) for name in settled))
            return self._sessions.get(key, lambda: self._start(compiled(settled))), settled
        except (CompileError, ShapeError) as error:
            small = [name for name, array in arrays.items() if array.ndim <= 1 and array.size <= _MOST_SIZES]
            fewest = _needs_values(error) and _fewest(
                [*settled, *(name for name in small if name not in settled)], compiled
            )
            if not fewest or fewest == settled:
                raise Fail(str(error)) from error
        self._settled = fewest
        return self._session(arrays)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return list(map(ort_value, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, where `error` is "" if the run succeeded."""

        def work() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, name="ipu-run").start()

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.receive(self.run(list(iobinding.outputs), iobinding.inputs, run_options))

    def close(self) -> None:
        """Release the device now, and not when the session is collected. A later run starts afresh."""
        self._sessions.clear()
        if self._owns_device:
            with self._device.lock:
                self._device.close()

    def __enter__(self) -> InferenceSession:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _open(source: Any, **options: Any) -> OpenModel:
    if not isinstance(source, (str, os.PathLike, bytes)):
        raise TypeError(f"A model is a path or bytes, not a {type(source).__name__}.")
    if not isinstance(source, bytes) and not os.path.exists(source):
        raise NoSuchFile(f"There is no file {source}.")
    try:
        return OpenModel(onnx.ModelProto.FromString(source) if isinstance(source, bytes) else source, **options)
    except DecodeError:
        raise InvalidProtobuf("The bytes are not an ONNX model, or are cut short.") from None
    except DataError as error:
        raise InvalidProtobuf(str(error)) from None
    except CompileError as error:
        raise Fail(str(error)) from error


def _checked(name: str, value: Any, port: Port) -> np.ndarray:
    """As in ONNX Runtime, a list takes the input's dtype, and an array must have it."""
    value = value.numpy() if isinstance(value, onnxruntime.OrtValue) else value
    try:
        array = np.asarray(value, port.dtype if isinstance(value, (list, tuple, int, float)) else None)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"The input {name!r} is not an array of {port.dtype}: {error}") from None
    if array.dtype != port.dtype:
        actual = type_name(array.dtype) if array.dtype.kind in "biuf" else array.dtype
        raise InvalidArgument(f"Unexpected input data type for {name!r}: {actual}, not {type_name(port.dtype)}.")
    if not port.takes(array.shape):
        raise InvalidArgument(f"The input {name!r} has the shape {list(array.shape)}, not {port.shape}.")
    return array


def _needs_values(error: Exception) -> bool:
    return isinstance(error, UnsupportedModel) and any(map(depends_on_data, error.problems))


def _fewest(names: Sequence[str], compiled: Callable[[Sequence[str]], Any]) -> tuple[str, ...]:
    """Those of these inputs that must be constants for the model to compile. None if even all do not help."""
    try:
        compiled(names)
    except (CompileError, ShapeError):
        return ()
    for name in reversed(names) if names[1:] else ():
        with suppress(CompileError, ShapeError):
            compiled(others := [other for other in names if other != name])
            names = others
    return tuple(names)
