"""The differentiator. Each op's rule is in its record."""

from ipu.builder.autodiff.walk import differentiate, gradients

__all__ = ["differentiate", "gradients"]
