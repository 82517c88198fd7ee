"""The ways to name a torch model: a module, an ExportedProgram, its .pt2 file, or `file.py:factory`."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import traceback
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import torch

from ipu.errors import DataError

_ONLY_WEIGHTS = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Opened(NamedTuple):
    """`example` is what came with the module, if anything did."""

    module: Any
    name: str
    example: Any = None


def open_source(source: Any) -> Opened:
    if isinstance(source, (str, os.PathLike)):
        path = os.fspath(source)
        return (
            open_source(_load_program(Path(path)))._replace(name=path) if path.lower().endswith(".pt2") else _made(path)
        )
    if type(source).__name__ == "ExportedProgram":
        example = source.example_inputs and Arguments(*source.example_inputs)
        return Opened(_unlifted(source), "The exported program", example)
    # torch.compile's wrapper takes any arguments, and renames every weight.
    return Opened(getattr(source, "_orig_mod", source), type(getattr(source, "_orig_mod", source)).__name__)


def _unlifted(program: Any) -> Any:
    """Without the guards on its inputs, which are Python source."""
    return program.module(**({"check_guards": False} if torch.__version__ >= "2.9" else {}))


def _made(spec: str) -> Opened:
    file, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file)
    if not path.is_file():
        raise DataError(f"{file} is missing. Name a Python file and a function in it, as in model.py:make.")
    found: Any = importlib.util.spec_from_file_location(f"_ipu_{path.stem}", path)
    with _running(path, f"{file} cannot be imported"):
        sys.modules[found.name] = script = importlib.util.module_from_spec(found)
        found.loader.exec_module(script)
    if not hasattr(script, name):
        own = [key for key, x in vars(script).items() if getattr(x, "__module__", "") == found.name and callable(x)]
        problem = f"has no {name!r}" if name else "needs a name after it"
        raise DataError(f"{file} {problem}. Name the function that makes the module: {file}:{['make', *own][-1]}.")
    with _running(path, f"{spec} failed"):
        made = getattr(script, name)
        made = made if isinstance(made, (torch.nn.Module, tuple)) else made()
    module, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not hasattr(module, "state_dict") or isinstance(module, type):
        raise DataError(f"{spec} gives a {type(module).__name__}. It must give a module, or (module, example inputs).")
    opened = open_source(module)
    return opened if example is None else opened._replace(example=example)


@contextmanager
def _running(path: Path, failure: str) -> Iterator[None]:
    """As when Python runs the file, it can import its neighbours."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        yield
    except (Exception, SystemExit) as error:  # the file is the user's code, and may raise anything
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path.absolute())
        ]
        raise DataError(
            f"{failure}{f' at line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(folder)


def _load_program(path: Path) -> Any:
    if not hasattr(torch, "export"):
        raise DataError(f"{path} needs a torch with torch.export, and this is {torch.__version__}.")
    if not zipfile.is_zipfile(path):
        raise DataError(
            f"{path} is {'not a whole .pt2 file' if path.exists() else 'missing'}. Write one with torch.export.save."
        )
    before, os.environ[_ONLY_WEIGHTS] = os.environ.get(_ONLY_WEIGHTS, "0"), "1"
    try:
        _refuse_code(path)
        return torch.export.load(path)
    except Exception as error:  # torch's readers share no base class
        cause = str(error).strip().split("\n")[0][:300]
        if "Weights only load failed" in cause:
            cause = "it holds a pickled object that is not a tensor, and loading that could run code"
        raise DataError(
            f"{path} cannot be loaded: {cause}. Export it again with plain tensors and torch {torch.__version__}, "
            "or give the module itself as file.py:factory."
        ) from None
    finally:
        os.environ[_ONLY_WEIGHTS] = before


def _refuse_code(path: Path) -> None:
    """Beside what goes through `torch.load`, torch would unpickle other constants and load compiled libraries."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if "aotinductor/" in entry.filename.lower():
                raise ValueError("it holds a library that AOTInductor compiled")
            if entry.filename.lower().endswith("constants_config.json"):
                for name, constant in json.loads(archive.read(entry))["config"].items():
                    if not constant["path_name"].startswith("tensor_"):
                        raise ValueError(f"its constant {name!r} is a pickled object, and loading that could run code")
