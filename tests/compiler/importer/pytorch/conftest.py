import pytest


@pytest.fixture(params=["export", "tracing"])
def route(request, monkeypatch):
    """Each way in: through torch.export, and as on a torch that lacks it."""
    from ipu.compiler.importer.pytorch import importing

    if request.param == "tracing":
        monkeypatch.setattr(importing, "_OLDEST_EXPORT", "99")
    elif importing.torch.__version__ < importing._OLDEST_EXPORT:
        pytest.skip("needs torch.export")
    return request.param
