"""Two of the published models that benchmarks/importer.py runs."""

import pytest

torch = pytest.importorskip("torch")

from support import exports
from support.onnx_models import assert_same, run_imported, run_original

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def assert_matches_alone_and_over_four_ipus(path, feeds, expected):
    shapes = {name: array.shape for name, array in feeds.items()}
    for ipus in (1, 4):
        assert_same(run_imported(path, feeds, shapes=shapes, ipus=ipus), expected, rtol=0, atol=1e-3)


def test_minilm():
    path, feeds = exports.export(exports.MINILM, None, None), exports.feeds_of(exports.MINILM)
    assert_matches_alone_and_over_four_ipus(path, feeds, run_original(path, feeds))


@pytest.mark.parametrize("exporter", exports.EXPORTERS)
def test_whisper_encoder(exporter, tmp_path):
    name = "openai/whisper-tiny"
    path = exports.export(name, exporter, tmp_path)
    assert_matches_alone_and_over_four_ipus(path, exports.feeds_of(name), exports.run_in_torch(name))
