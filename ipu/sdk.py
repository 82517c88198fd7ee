"""Finding the Poplar SDK's `popart` module, and the facts about its devices that the launcher needs too."""

from __future__ import annotations

import importlib
import json
import os
import sys
from contextlib import suppress
from types import ModuleType

from ipu.errors import DeviceError

MAX_IPUS = 64  # that one process can hold
TILES = 1472  # on one IPU
TILE_BYTES = 638_976


def enabled() -> bool:
    """Whether the SDK's `enable` script has been sourced in this environment."""
    return bool(os.environ.get("POPLAR_SDK_ENABLED"))


def ipus_to_acquire(ipus: int, replicas: int) -> int:
    """IPUs for each replica. Hardware comes in powers of two, so a model on 3 IPUs holds 4."""
    if not isinstance(replicas, int) or replicas < 1 or replicas & (replicas - 1):
        raise DeviceError(
            f"IPUs are acquired in powers of two, so a process's replicas must be 1, 2, 4, 8, ..., not {replicas!r}"
        )
    each = 1 << (ipus - 1).bit_length()
    if each * replicas > MAX_IPUS:
        raise DeviceError(
            f"{replicas} replicas x {each} IPUs is more than the {MAX_IPUS} that one process can hold. "
            "Share the replicas between processes, with `run_ipu.sh --instances`."
        )
    return each


def target_options(chip: str) -> dict[str, str]:
    """$POPLAR_TARGET_OPTIONS, which poprun sets too. Without it, a pod's IPUs are behind gateways and a card is not."""
    text = os.environ.get("POPLAR_TARGET_OPTIONS") or "{}"
    try:
        given = {key: str(value) for key, value in json.loads(text).items()}
    except (ValueError, AttributeError):
        example = json.dumps({"gatewayMode": "true"})
        raise DeviceError(f"POPLAR_TARGET_OPTIONS is {text!r}. It must be a JSON object, such as {example}.") from None
    return {**given, "gatewayMode": given.get("gatewayMode", str(chip.lower() != "c600")).lower()}


def import_popart() -> ModuleType:
    """Return the SDK's PopART, or say why it cannot be had."""
    if not enabled():
        raise DeviceError(
            "The Poplar SDK is not enabled (POPLAR_SDK_ENABLED is not set). Run `source <sdk>/enable` or "
            '`./run_ipu.sh --sdk <sdk> ...`, or use device="sim" to run on the simulator.'
        )
    # Without this, a fork after the RDMA driver has started hangs, and PopART never sets it.
    os.environ.setdefault("RDMAV_FORK_SAFE", "1")
    try:
        popart = importlib.import_module("popart")
    except (ImportError, RuntimeError) as error:
        if isinstance(error, RuntimeError):
            remedy = "Use the Python that the SDK was built for (3.8 for Ubuntu 20.04)."
        elif "onnx" in sys.modules and not isinstance(error, ModuleNotFoundError):
            remedy = "PopART must be imported before onnx, so put `import ipu` first in your program."
        else:
            remedy = "Source enable.sh in the SDK's popart-* folder as well as in poplar-*."
        raise DeviceError(f"Poplar is enabled, but importing popart failed: {error}. {remedy}") from error
    if not hasattr(popart, "InferenceSession"):
        raise DeviceError(
            f"The popart at {getattr(popart, '__file__', None)} is not Graphcore's: the one on PyPI is an "
            "unrelated project. Run `pip uninstall popart`; the SDK brings its own."
        )
    return popart


def import_before_onnx() -> None:
    """PopART refuses to load after onnx. A failure is reported later, when a device is asked for."""
    if enabled():
        with suppress(DeviceError):
            import_popart()
