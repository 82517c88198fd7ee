import pytest

from support import random_graphs


@pytest.mark.parametrize("first", range(0, 200, 50))
@pytest.mark.parametrize("kind", [random_graphs.Built, random_graphs.Imported])
def test_the_simulator_gives_what_numpy_does(kind, first):
    for seed in range(first, first + 50):
        random_graphs.check(kind, seed)
