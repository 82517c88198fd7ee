"""Finding the model's state dict among all else that a training script saved."""

from __future__ import annotations

import re
from typing import Any, Iterator

import numpy as np

_USUAL = ("model", "state_dict", "model_state_dict")  # the first that is there is taken
_BOOKKEEPING = re.compile("optim|schedul|scaler|rng|random|callbacks|loops|hyper_param|hparams|metric|loss", re.I)
_AVERAGED = re.compile("(^|[^a-z])(ema|swa)([^a-z]|$)", re.I)
_SETTINGS = ("argparse.", "pathlib.", "datetime.", "numpy.", "types.SimpleNamespace")
_DEPTH = 4


class Ambiguous(ValueError):
    """The file holds several models."""


class Inert:
    """Stands for an object of any other class, or the result of any function. It takes all and does nothing."""

    origin, is_tensor = "", False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any) -> Inert:
        return self

    __setstate__ = __setitem__ = append = extend = add = _ignore


def inert(origin: str, is_tensor: bool = False) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin, "is_tensor": is_tensor})


def describe(value: Any) -> str:
    if isinstance(value, Inert):
        return f"refers to {value.origin}, and only plain tensors are loaded"
    return f"holds something other than a state dict, of the type {type(value).__name__}"


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Inert) and value.is_tensor)


def _tables(saved: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict]]:
    """Each table of tensors that could be a model's, with the keys that lead to it."""
    if not isinstance(saved, dict) or "param_groups" in saved or len(path) > _DEPTH:
        return
    for key in _USUAL:
        if found := list(_tables(dict.get(saved, key), (*path, key))):
            yield from found
            return
    entries = {key: value for key, value in dict.items(saved) if isinstance(key, str)}
    others = {key: x for key, x in entries.items() if key not in _USUAL and not key.endswith("_extra_state")}
    nested = [found for key in others if not _BOOKKEEPING.search(key) for found in _tables(others[key], (*path, key))]
    tensors = [key for key, value in entries.items() if _is_tensor(value)]
    # Beside other things, a tensor such as a loss is no weight.
    layered = any("." in key or key in ("weight", "bias") for key in tensors)
    if tensors and (layered or len(tensors) == len(saved) or (path and path[-1] in _USUAL and not nested)):
        yield path, saved
    yield from nested


def _indexed(saved: Any) -> Any:
    """A list or a tuple as a table, with its places for keys."""
    return {str(place): item for place, item in enumerate(saved)} if isinstance(saved, (list, tuple)) else saved


def _is_flat_model(saved: Any) -> bool:
    """Whether it has tensors such as `w` beside entries such as `epoch`, and no object that could be the model."""
    if not isinstance(saved, dict) or "param_groups" in saved:
        return False
    if any(isinstance(x, Inert) and not (x.is_tensor or x.origin.startswith(_SETTINGS)) for x in dict.values(saved)):
        return False
    return any(isinstance(x, np.ndarray) and x.ndim and not _BOOKKEEPING.search(str(k)) for k, x in dict.items(saved))


def state_dict(saved: Any, key: str | None) -> dict[str, np.ndarray]:
    """The model's tensors, or those under `key`, whose parts are joined by "/"."""
    start = tuple(filter(None, (key or "").split("/")))
    for part in start:
        saved = _indexed(saved)
        if not isinstance(saved, dict) or part not in saved:
            known = f", only {', '.join(map(repr, list(saved)[:12]))}" if isinstance(saved, dict) else ""
            raise ValueError(f"it has no entry {part!r}{known}")
        saved = saved[part]
    tables = {
        "/".join(path): table for path, table in _tables(_indexed(saved), start) if path != start or table is saved
    }
    if not tables and _is_flat_model(saved):
        tables = {"/".join(start): saved}
    tables = {name: table for name, table in tables.items() if not _AVERAGED.search(name)} or tables
    if key and "/".join(start) in tables:
        tables = {key: saved}
    if len(tables) > 1:
        raise Ambiguous(f"it holds several state dicts: {', '.join(repr(name or '/') for name in tables)}")
    if not tables:
        models = [key for key in _USUAL if isinstance(saved, dict) and isinstance(dict.get(saved, key), Inert)]
        raise ValueError(f"its entry {models[0]!r} {describe(saved[models[0]])}" if models else f"it {describe(saved)}")
    (table,) = tables.values()
    for name, value in dict.items(table):
        is_weight = _is_tensor(value) or ("." in str(name) and not str(name).endswith("_extra_state"))
        if is_weight and not isinstance(value, np.ndarray):
            raise ValueError(f"its entry {name!r} {describe(value)}")
    return {name: x for name, x in dict.items(table) if isinstance(name, str) and isinstance(x, np.ndarray)}
