"""Custom ops: our NMS, the compile step for anyone's op, and the host stand-in that runs them."""

from ipu.custom_ops.host_op import HostOp, estimate, infer  # noqa: F401
from ipu.custom_ops.library import Library, build, folder_of, has, load, source_files  # noqa: F401

# The other names are for the builder, the planner and bundles.
__all__ = ["HostOp", "Library", "build", "load"]
