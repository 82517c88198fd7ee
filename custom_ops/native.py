"""The C interface of a library built for the host stand-in (host/src/api.cpp)."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from functools import lru_cache
from pathlib import Path

from ipu.errors import DeviceError

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "error": (c_char_p, []),
    "ops": (c_char_p, []),
    "new": (c_void_p, [c_char_p, c_char_p]),
    "delete": (None, [c_void_p]),
    "set_ints": (None, [c_void_p, c_char_p, c_void_p, c_int]),
    "set_floats": (None, [c_void_p, c_char_p, c_void_p, c_int]),
    "set_string": (None, [c_void_p, c_char_p, c_char_p, c_int]),
    "set_compiler": (None, [c_void_p]),
    "add_codelets": (None, [c_void_p, c_char_p]),
    "modified": (c_char_p, [c_void_p]),
    "gradients": (c_char_p, [c_void_p]),
    "become_gradient": (c_char_p, [c_void_p, c_int]),
    "add_input": (c_char_p, [c_void_p, c_int, c_char_p, c_void_p, c_int]),
    "setup": (c_char_p, [c_void_p]),
    "grow": (c_char_p, [c_void_p, c_int, c_int]),
    "run": (c_char_p, [c_void_p, c_void_p, c_void_p]),
    "profile": (c_char_p, [c_void_p]),
    # Only if it includes the header for patterns.
    "patterns": (c_char_p, []),
    "apply_patterns": (c_char_p, [c_char_p, c_void_p, c_int, c_void_p, c_void_p]),
}


@lru_cache(maxsize=None)
def open_library(path: Path) -> ctypes.CDLL:
    """Load a library, which runs the static objects that register its ops."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"Cannot load a compiled op: {error}. Run `ipu cache clear` to build it again.") from error


@lru_cache(maxsize=None)
def open_host_library(path: Path) -> ctypes.CDLL:
    library = open_library(path)
    for name, (result, arguments) in _SIGNATURES.items():
        if function := getattr(library, f"ipu_host_{name}", None):
            function.restype, function.argtypes = result, arguments
    return library


def registered_ops(path: Path) -> list[tuple[str, str]]:
    lines = open_host_library(path).ipu_host_ops().decode().splitlines()
    return [(domain, op_type) for domain, _, op_type in (line.partition("\t") for line in lines)]


def registered_patterns(path: Path) -> list[tuple[str, bool, bool]]:
    """The name of each, whether it is on by default, and whether it is mandatory."""
    lines = getattr(open_host_library(path), "ipu_host_patterns", bytes)().decode().splitlines()
    return [(name, on == "1", mandatory == "1") for on, mandatory, name in (line.split(" ", 2) for line in lines)]
