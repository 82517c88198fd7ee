"""Released import paths that have moved. Each still imports, and gives what is now elsewhere."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, to the modules that now hold its names.
MOVED: dict[str, list[str]] = {
    "ipu.builder.dtypes": ["ipu.ir.dtypes"],
}


class _Finder:
    """Last among Python's finders, so it is asked only for what is not on disk."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(old.startswith(f"{name}.") for old in MOVED)
        return ModuleSpec(name, self, is_package=is_package) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(name) for name in MOVED[module.__name__]]
        if len(homes) == 1 and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = homes[0]  # the very module, so that setting an attribute works too
            return
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Finder())
