"""Running small bF functions on the simulator, and comparing them with an outside reference."""

import numpy as np

import ipu
from ipu import builder as bF
from ipu.nested import leaves


def evaluate(function, *arrays):
    """`function` of one placeholder for each array. Also checks that the shapes known at build time are right."""
    with bF.Graph() as graph:
        inputs = [bF.placeholder(array.dtype, array.shape) for array in arrays]
        fetches = function(*inputs)
    with ipu.Session(graph, fetches, device="sim") as session:
        results = session.run(dict(zip(inputs, arrays)))
    for (_, tensor), (_, result) in zip(leaves(fetches), leaves(results)):
        assert (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
    return results


def assert_matches(function, reference, *arrays, tolerance=1e-5):
    """Shape, dtype (narrowed to 32 bits) and values."""
    results, expected = (list(leaves(tree)) for tree in (evaluate(function, *arrays), reference(*arrays)))
    assert len(results) == len(expected)
    for (_, result), (_, wanted) in zip(results, expected):
        wanted = np.asarray(wanted)
        assert (result.shape, result.dtype.name) == (wanted.shape, wanted.dtype.name.replace("64", "32"))
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
