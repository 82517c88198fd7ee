"""The shared stand-in, with which an op registers itself when a script loads it with ctypes."""

from __future__ import annotations

import ctypes
import os
import re
from functools import lru_cache
from pathlib import Path

from ipu.custom_ops import native, stand_in
from ipu.errors import DeviceError

_MAPPED = re.compile(rb" (/[^\n]*/" + stand_in.SHARED.encode() + rb"\w+\.so)")
_Compiler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)


def loaded() -> list[Path]:
    """The copies that this process has: one for each compiler and set of flags that its ops were built with."""
    paths = [Path(os.fsdecode(path)) for path in dict.fromkeys(_MAPPED.findall(Path("/proc/self/maps").read_bytes()))]
    for path in paths:
        _serve(path)
    return paths


@lru_cache(maxsize=None)  # which also keeps the callback alive
def _serve(shared: Path) -> object:
    """Compile the codelets that its ops ask for."""
    from ipu.custom_ops import popc

    if stand_in.version() not in shared.name:
        raise DeviceError(
            f"A loaded op was built against {shared}, which is of another version of this package. "
            'Run eval "$(ipu build-ops --env)", and build the op again.'
        )
    replies: dict[str, ctypes.Array] = {}

    @_Compiler
    def compile_codelets(source: bytes, flags: bytes) -> int:
        try:
            reply = f"+{popc.loadable(os.fsdecode(source), flags.decode(), shared)}"
        except BaseException as error:  # none can pass through C++
            reply = f"-{str(error).rstrip('.') or type(error).__name__}"
        return ctypes.addressof(replies.setdefault(reply, ctypes.create_string_buffer(os.fsencode(reply))))

    native.open_host_library(shared).ipu_host_set_compiler(compile_codelets)
    return compile_codelets
