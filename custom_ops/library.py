"""Built op libraries, and which of them this process has loaded."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import ipu.sdk
from ipu.custom_ops import native, shared, stand_in, toolchain
from ipu.custom_ops.sources import Sources
from ipu.errors import CompileError, Error
from ipu.files import PathLike

_NMS = Path(__file__).resolve().parent / "nms"
_NMS_OPS = (("ai.graphcore", "Nms"), ("ai.graphcore", "nms"))
_IDENTIFIER = re.compile(rb'OperatorIdentifier\b[^;"]*"([^"]*)"\s*,\s*"([^"]+)"')

# The library loaded last for each (domain, type).
_providers: dict[tuple[str, str], Library] = {}
# For each folder, its last build for the host.
_host_builds: dict[Path, Path] = {}


@dataclass(frozen=True)
class Library:
    """A compiled folder of ops. `digest` covers all of its sources, codelets included."""

    path: Path
    source: Path
    digest: str
    ops: tuple[tuple[str, str], ...]
    sdk: bool

    def load(self) -> Library:
        """Make the ops available to PopART, or to the simulator. Loading twice does no harm."""
        if self.sdk:
            native.open_library(self.path)
        else:
            _host_builds[self.source] = self.path
        if self.source != _NMS:
            _providers.update(dict.fromkeys(self.ops, self))
        return self


def build(folder: PathLike | None = None, *, sdk: bool | None = None) -> Library:
    """Compile the ops in `folder`, or our NMS, unless the cache has them.

    `sdk` chooses between the Poplar SDK and the host stand-in; the default is the SDK if one is enabled.
    """
    sources = Sources.read(_NMS if folder is None else folder)
    if ipu.sdk.enabled() if sdk is None else sdk:
        # PopART cannot be asked which library an op came from, so read the identifiers in the source.
        found = [pair for content in sources.contents.values() for pair in _IDENTIFIER.findall(content)]
        ops = tuple(sorted({(domain.decode(), op_type.decode()) for domain, op_type in found}))
        return Library(toolchain.build_for_sdk(sources), sources.folder, sources.digest, ops, sdk=True)
    path = stand_in.build_folder(sources)
    ops = tuple(native.registered_ops(path))
    if not ops and not native.registered_patterns(path):
        raise CompileError(f"{sources.folder} registers no op. Define a static popart::OpCreator for it.")
    return Library(path, sources.folder, sources.digest, ops, sdk=False)


def load(folder: PathLike) -> Library:
    """Build and load the ops in `folder`, so that graphs can use them.

    Loading an edited folder again replaces its ops on the simulator.
    """
    return build(folder).load()


def folder_of(domain: str, op_type: str) -> Path | None:
    """The loaded folder that provides an op. None for our own ops, and for unknown ones."""
    library = _providers.get((domain, op_type))
    return library.source if library else None


def has(domain: str, op_type: str) -> bool:
    """Whether a user's library provides an op, loaded by `load` or with ctypes."""
    return (domain, op_type) in _providers or _self_registered(domain, op_type) is not None


def with_patterns() -> list[Path]:
    """The loaded libraries that may have patterns."""
    return [*_host_builds.values(), *shared.loaded()]


def _self_registered(domain: str, op_type: str) -> Path | None:
    return next((path for path in shared.loaded() if (domain, op_type) in native.registered_ops(path)), None)


def source_files(folder: PathLike) -> dict[str, bytes]:
    """The files that building `folder` reads, by their paths within it: what a bundle must carry."""
    sources = Sources.read(folder)
    outside = [name for name in sources.contents if name.startswith("../")]
    if outside:
        raise Error(f"The op in {folder} includes {', '.join(outside)}. To go in a bundle, all must be in its folder.")
    return sources.contents


def needs_sdk(domain: str, op_type: str) -> bool:
    """Whether an op is loaded for the SDK, and uses more of it than the stand-in has."""
    library = _providers.get((domain, op_type))
    return library is not None and library.sdk and not _builds_for_host(library)


@lru_cache(maxsize=None)
def _builds_for_host(library: Library) -> bool:
    try:
        build(library.source, sdk=False)
    except CompileError:
        return False
    return True


def host_library(domain: str, op_type: str) -> Path:
    """The host build that has an op, made now if it is our NMS or was loaded only for the SDK."""
    library = _providers.get((domain, op_type))
    if library:
        return build(library.source, sdk=False).path if library.sdk else library.path
    if path := _self_registered(domain, op_type):
        return path
    if (domain, op_type) in _NMS_OPS:
        return _host_nms()
    others = [op for path in shared.loaded() for op in native.registered_ops(path)]
    known = ", ".join(f"{domain}.{op_type}" for domain, op_type in (*_NMS_OPS, *_providers, *others))
    raise CompileError(
        f"No loaded library has the op {domain}.{op_type}. Call ipu.custom_ops.load(folder) with its sources "
        f"first. Loaded: {known}."
    )


@lru_cache(maxsize=None)
def _host_nms() -> Path:
    return build(sdk=False).path
