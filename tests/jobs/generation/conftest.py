import pytest


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """The references are tiny, and torch's threads would only wait for each other."""
    try:
        import torch
    except ImportError:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
