import pytest

from support.released import PAGES, TORCH_PAGES, run_page

SLOW = ["detection", "sequences"]  # these download a model


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in PAGES if page not in TORCH_PAGES],
)
def test_the_examples_still_run(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stderr
