import pytest

pytest.importorskip("torch")

from support.released import SURFACE, TORCH_PAGES, run_page
from support.surface import module_faults

MODULES = SURFACE["modules that need torch"]


@pytest.mark.parametrize("name", MODULES)
def test_a_module_keeps_its_path_names_and_parameters(name):
    assert module_faults(name, MODULES[name]) == []


@pytest.mark.slow
@pytest.mark.parametrize("page", TORCH_PAGES)
def test_the_examples_still_run(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stderr
