"""Running a model: choosing a device, and Session."""

from ipu.runtime.device import Device
from ipu.runtime.session import Session

__all__ = ["Device", "Session"]
