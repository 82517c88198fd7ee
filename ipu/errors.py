"""The errors that ipu-deploy raises on purpose."""

from __future__ import annotations

import importlib
import shlex
import sys
from types import ModuleType
from typing import Sequence


class Error(Exception):
    """Base of every deliberate error. The command line prints it without a traceback."""


class ShapeError(Error, ValueError):
    """Shapes, dtypes or arguments that do not fit together.

    It reads "caller: op: problem; got ...", where `op` is PopART's and `caller` the function that the user called.
    """

    def __init__(self, problem: str = "", *, op: str = "", got: Sequence[object] | None = None) -> None:
        self.problem, self.op, self.got = problem, op, got
        self.name_caller("", None)

    def name_caller(self, caller: str, given: Sequence[object] | None) -> None:
        """`given` is shown unless the error says for itself what it got."""
        self.caller, got = caller, given if self.got is None else self.got
        same = caller.replace("_", "") == self.op.lower()
        message = ": ".join(filter(None, [caller, "" if same else self.op, self.problem]))
        self.args = (f"{message}; got {', '.join(map(str, got))}" if got else message,)


class DataError(Error, ValueError):
    """A user's file or array that cannot be read as what it should be."""


class PromptTooLong(DataError):
    """More tokens than a generator has room for."""


class BadStop(DataError):
    """Stop strings that a generator cannot look for."""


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
