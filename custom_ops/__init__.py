"""Custom ops: our NMS, the compile step for anyone's op, and the host stand-in that runs them."""

from ipu.custom_ops.host_op import HostOp, estimate, infer
from ipu.custom_ops.library import Library, build, folder_of, load, source_files

__all__ = ["HostOp", "Library", "build", "estimate", "folder_of", "infer", "load", "source_files"]
