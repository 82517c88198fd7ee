"""Comparing arrays."""

import numpy as np


def assert_identical(actual, expected):
    """As `strict=True` does, which NumPy 1.22 lacks."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual, expected)
