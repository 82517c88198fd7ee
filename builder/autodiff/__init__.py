"""The differentiator. Importing the rule modules fills its table."""

from ipu.builder.autodiff import composite, elementwise, indexing, nn, spatial
from ipu.builder.autodiff.walk import differentiate, gradients

__all__ = ["composite", "differentiate", "elementwise", "gradients", "indexing", "nn", "spatial"]
