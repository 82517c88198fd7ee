import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.jobs.packing import pack, windows
from ipu.jobs.scoring import LanguageModel
from support.gpt2 import END, write_tiny_gpt2

TEXTS = ["", "Hello", "né <|endoftext|>", "long " * 130]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def session(folder):
    with ipu.Session(LanguageModel(folder).bundle, device="sim") as session:
        yield session


def test_the_fields(session):
    found = session.run({"text": TEXTS})
    assert found.lengths.tolist() == [len(text.encode()) + 1 for text in TEXTS]
    assert found.paddings.tolist() == [[0] * length + [1] * (651 - length) for length in found.lengths]
    assert np.array_equal(found.log_pplx_per_token > 0, found.paddings == 0)
    np.testing.assert_allclose(found.log_pplx_per_sample, found.log_pplx_per_token.sum(1), rtol=1e-6)
    assert found.tokens_from_labels.tolist() == [f"{text}<|endoftext|>" for text in TEXTS]
    assert found.num_oovs_per_sample.tolist() == [0] * 4
    assert found.ids[1, :7].tolist() == [END, *(byte - ord("!") for byte in b"Hello"), END]


@given(st.text(max_size=30), st.lists(st.integers(0, 400), max_size=4))
def test_a_score_does_not_depend_on_the_rest_of_the_batch(session, text, others):
    (alone,) = session.run({"text": [text]}).log_pplx_per_token
    together = session.run({"text": [*("x" * length for length in others), text]}).log_pplx_per_token
    np.testing.assert_allclose(together[-1, : len(alone)], alone, atol=1e-4)


@pytest.mark.parametrize("text", ["ab", [b"ab"], np.array(["ab"]), ("ab",)])
def test_text_in_any_usual_form(session, text):
    assert session.run({"text": text}).tokens_from_labels.tolist() == ["ab<|endoftext|>"]


def test_no_text(session):
    assert {len(values) for values in session.run({"text": []}).values()} == {0}


@pytest.mark.parametrize(
    ("feeds", "message"),
    [({"ids": [1]}, "one feed, 'text'"), ({"text": ["a", None]}, "item 1 is None"), ({"text": [b"\xff"]}, "UTF-8")],
)
def test_other_feeds_are_explained(session, feeds, message):
    with pytest.raises(ipu.Error, match=message):
        session.run(feeds)


@given(st.lists(st.integers(1, 70), max_size=40), st.integers(4, 21))
def test_packed_windows_score_every_item_once_with_half_a_context_or_more(lengths, context):
    scored = []
    packed = pack(windows(lengths, context), [3, context])
    for length, rows in packed.items():
        for row in rows:
            assert sum(window.size for window in row) <= length
            assert (length == 3) == (max(window.size for window in row) <= 3)
            for text, start, first, stop in row:
                assert first - start >= min(first, context // 2)
                scored += [(text, place) for place in range(first, stop)]
        assert sum(2 * sum(window.size for window in row) <= length for row in rows) <= 1
    assert sorted(scored) == [(text, place) for text, length in enumerate(lengths) for place in range(length)]


def test_the_long_shape_is_compiled_only_when_needed_and_shares_the_weights(folder):
    bundle = LanguageModel(folder, ipus="auto").bundle
    short, long = ({value.weight for value in subgraph.module.variables} for subgraph in bundle.subgraphs.values())
    assert short and short == long
    with ipu.Session(bundle, device="sim") as session:
        opened = [list(session.profile()["subgraphs"]) for _ in session.stream({"text": text} for text in TEXTS[2:])]
    assert opened == [["rows_256"], ["rows_256", "rows_300"]]


@pytest.mark.filterwarnings("error")
def test_a_saved_pipeline_scores_text_and_its_device_part_runs_alone(folder, session, tmp_path):
    LanguageModel(folder, ipus=4).save(tmp_path)
    expected = session.run({"text": TEXTS})
    with ipu.Session(LanguageModel(tmp_path).bundle, device="sim", replicas=2) as again:
        np.testing.assert_allclose(
            again.run({"text": TEXTS}).log_pplx_per_token, expected.log_pplx_per_token, atol=1e-4
        )
        assert [part["ipus"] for part in again.profile()["subgraphs"].values()] == [4, 4]
    ids = expected.ids[3:]
    with ipu.Session(ipu.load(tmp_path), subgraph="rows_256", device="sim") as part:
        found = part.run({"ids": ids[:, :256], "positions": [np.arange(256)], "labels": ids[:, 1:257]})
    np.testing.assert_allclose(found.log_pplx_per_token, expected.log_pplx_per_token[3:, :256], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "bert"}, "not a known language model"),
        ({"activation_function": "mish"}, "activation_function = 'mish'"),
        ({"vocabulary": 100}, "only 100 tokens"),
        ({"eos_token_id": None}, "has no eos_token_id"),
        ({"n_layer": 3}, "no tensor 'transformer.h.2"),
    ],
)
def test_another_model_is_refused(tmp_path, options, message):
    with pytest.raises(ipu.Error, match=message):
        LanguageModel(write_tiny_gpt2(tmp_path, **options))


def test_saving_leaves_a_users_model_alone(folder):
    with pytest.raises(ipu.Error, match="config.json is not part of a bundle"):
        LanguageModel(folder).save(folder)


def test_any_graph_can_offer_a_host_subgraph(tmp_path):
    def total(feeds, stream):
        return sum(stream("squares", ({"x": int(word)} for word in feeds["words"].split())))

    with bF.Graph() as graph:
        graph.add_subgraph("squares", bF.square(bF.placeholder("int32", [], "x")))
    graph.add_host_subgraph("default", total)
    with ipu.Session(graph, device="sim") as session:
        assert session.run({"words": "1 2 3"}) == 14
    with pytest.raises(ipu.Error, match="closed"):
        session.run({"words": "1"})
    with pytest.raises(ipu.Error, match="already has"):
        graph.add_subgraph("default", {})
    with pytest.warns(UserWarning, match="'default'"):
        ipu.compile(graph).save(tmp_path)
