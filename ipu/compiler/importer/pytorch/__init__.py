"""Importing a torch module. Only this file can be imported without torch."""

from __future__ import annotations

import os
import re
from typing import Any, Mapping, Sequence

import numpy as np

from ipu import builder as bF
from ipu.compiler.importer.model import Lowered, bounds_of
from ipu.errors import import_extra

TORCHSCRIPT_OPSET = 17  # the newest that torch 2.0.1 writes in full
_TORCH_FILE = re.compile(r"\.(pt2|PT2|py(:\w*)?)$")


def import_torch(
    module: Any,
    example_inputs: Any = None,
    *,
    constants: Mapping[str, Any] | None = None,
    check: bool = True,
    bounded: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> bF.Graph:
    """Lower a torch module for inputs shaped like `example_inputs`.

    Those are a tensor, a tuple of `forward`'s arguments or a dict of its keyword arguments. Inputs are named after
    `forward`'s parameters. Outputs are "output" for one tensor, "output_0", "output_1"... for a tuple, and the
    keys of a dict or a dataclass; a key that is also an input's name gets "output_" before it.
    Variables have the names of the module's `state_dict`. A module on the meta device gives a graph that can be
    planned, but not saved or run. An ExportedProgram, a .pt2 file or "file.py:factory" may stand for the module,
    and bring its own example.

    The graph computes as in evaluation mode. A Session that trains it follows the mode that the module has now.

    Args:
        constants: values for some of `forward`'s parameters, which are then not fed.
        check: compare the graph with the module, and refuse it if a value is shown to be wrong.
        bounded, bounds: as for `ipu.compile`.
    """
    call = call_of(module, example_inputs, constants, bounds=bounds_of(bounded, bounds))
    return lower_torch(call, check=check, trains=True).require()


def call_of(
    source: Any,
    example_inputs: Any,
    constants: Mapping[str, Any] | None,
    others: Mapping[str, Any] | None = None,
    bounds: Mapping[str, int] | None = None,
) -> Any:
    """The module with its inputs. `others` are arrays or shapes for some of them."""
    import_extra("torch", "torch")
    from ipu.compiler.importer.pytorch.calling import Call

    return Call(source, example_inputs, constants or {}, others or {}, bounds)


def lower_torch(call: Any, **options: bool) -> Lowered:
    """Import what `call_of` gave, collecting its problems instead of raising."""
    from ipu.compiler.importer.pytorch.importing import lower_call

    return lower_call(call, **options)


def is_torch(source: Any) -> bool:
    """Whether it is a module, an ExportedProgram, a .pt2 file or `file.py:factory`."""
    is_path = isinstance(source, (str, os.PathLike))
    return bool(_TORCH_FILE.search(os.fspath(source))) if is_path else hasattr(source, "state_dict")


def is_shapes(given: Any) -> bool:
    """As opposed to example inputs."""
    return isinstance(given, Mapping) and all(
        isinstance(shape, (tuple, list)) and all(isinstance(size, (int, np.integer)) for size in shape)
        for shape in given.values()
    )


def zeros_like_shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, np.ndarray] | None:
    """Example inputs for a module that takes float32."""
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} if shapes else None


def mend_exporter(torch: Any) -> None:
    """Teach the tracing exporter the ops that this release of torch lacks."""
    if torch.__version__.startswith("2.0."):
        from ipu.compiler.importer.pytorch.torch_2_0 import add_missing_exports

        add_missing_exports(TORCHSCRIPT_OPSET)
