"""The errors that ipu-deploy raises on purpose."""

from __future__ import annotations

import importlib
import shlex
import sys
from types import ModuleType


class Error(Exception):
    """Base of every deliberate error. The command line prints it without a traceback."""


class ShapeError(Error, ValueError):
    """Shapes, dtypes or arguments that do not fit together."""


class DataError(Error, ValueError):
    """A user's file or array that cannot be read as what it should be."""


class CompileError(Error):
    """A graph that PopART could not run, or that does not fit the IPUs."""


class DeviceError(Error):
    """The SDK, a device or a compiler is missing or unusable."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # pip finds ipu-deploy installed, and adds only the extra: to this environment, which may not be the shell's.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"ipu-deploy[{extra}]"])
        raise Error(f"{module} is needed for this and could not be imported ({error}). Run: {command}") from error
