"""Feeding the device from the host, under the names that TPU programs use."""

from ipu.infeed.channel import InfeedClosed, prefetch

__all__ = ["InfeedClosed", "prefetch"]
