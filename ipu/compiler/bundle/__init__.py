"""A compiled model, in memory and in a folder."""

from ipu.compiler.bundle.bundle import Bundle, load
from ipu.compiler.bundle.subgraph import Subgraph

__all__ = ["Bundle", "Subgraph", "load"]
