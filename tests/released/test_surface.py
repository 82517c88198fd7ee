import pytest

from ipu.cli import main
from support.released import SURFACE
from support.surface import broken_calls, commands, module_faults, parameters


@pytest.mark.parametrize("name", SURFACE["modules"])
def test_a_module_keeps_its_path_names_and_parameters(name):
    assert module_faults(name, SURFACE["modules"][name]) == []


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_a_command_keeps_its_arguments_and_flags(name):
    released, current = SURFACE["commands"][name], commands(main)[name]
    assert len(current["arguments"]) >= len(released["arguments"])
    assert set(released["flags"]) - set(current["flags"]) == set()


@pytest.mark.parametrize(
    "current, breaks",
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a=0, b=1, c=2, d=3, **more: 0, False),
        (lambda b=1, a=0, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(current, breaks):
    assert bool(broken_calls("a, b=, *, c=", parameters(current))) == breaks
