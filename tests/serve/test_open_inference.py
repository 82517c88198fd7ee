"""The Open Inference Protocol, through Triton's own client and by hand."""

import gzip
import json

import numpy as np
import pytest

triton = pytest.importorskip("tritonclient.http")

from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import ipu
from ipu import builder as bF
from support.onnx_models import run_original
from support.serving import saved, serving, triton_inputs

INFER = "/v2/models/model/infer"
TYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{"FP16": "float16", "FP32": "float", "FP64": "double"},
}
RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.normal(size=(3, 2)).astype(np.float32), "ids": np.array([4, 0, 2])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    text = """g (float[n, 2] x, int64[n] ids) => (float[n, 2] y, int64[n] best) {
        rows = Gather(table, ids)
        y = Add(x, rows)
        best = ArgMax<axis = 1, keepdims = 0>(y)
    }"""
    return saved(tmp_path_factory.mktemp("lookup"), text, table=RNG.normal(size=(5, 2)).astype(np.float32))


@pytest.fixture(scope="module")
def endpoint(path):
    with serving(path, "--batch", 4, "--max-body", "64KiB") as endpoint:
        yield endpoint


def assert_same(found, expected):
    assert {name: (x.dtype, x.shape) for name, x in found.items()} == {
        k: (x.dtype, x.shape) for k, x in expected.items()
    }
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array)


def test_health_and_metadata(endpoint):
    with endpoint.triton() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and client.is_model_ready("model", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("model", "2")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_repository_index() == [{"name": "model", "version": "1", "state": "READY"}]
        assert client.get_model_config("model")["input"][1] == {"name": "ids", "data_type": "TYPE_INT64", "dims": [-1]}
        metadata = client.get_model_metadata("model", "1")
    assert (metadata["name"], metadata["versions"]) == ("model", ["1"])
    assert [tuple(x.values()) for x in metadata["inputs"] + metadata["outputs"]] == [
        ("x", "FP32", [-1, 2]),
        ("ids", "INT64", [-1]),
        ("y", "FP32", [-1, 2]),
        ("best", "INT64", [-1]),
    ]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_infer(endpoint, path, binary, compression):
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    assert_same(endpoint.infer(FEEDS, binary=binary, model_version="1", **options), run_original(path, FEEDS))


def test_outputs_are_chosen_each_in_its_own_form(endpoint, path):
    outputs = [triton.InferRequestedOutput("best", binary_data=False), triton.InferRequestedOutput("y")]
    with endpoint.triton() as client:
        result = client.infer("model", triton_inputs(FEEDS), outputs=outputs, request_id="é1")
    response, expected = result.get_response(), run_original(path, FEEDS)
    assert (response["id"], response["model_name"], response["model_version"]) == ("é1", "model", "1")
    assert response["outputs"][0]["data"] == expected["best"].tolist() and "data" not in response["outputs"][1]
    np.testing.assert_array_equal(result.as_numpy("y"), expected["y"])
    assert list(endpoint.infer(FEEDS, outputs=outputs[:1])) == ["best"]


@pytest.mark.parametrize("binary", [True, False])
def test_no_rows_and_numbers_that_json_lacks(endpoint, path, binary):
    outputs = [triton.InferRequestedOutput("y", binary)]
    odd = {**FEEDS, "x": np.array([[np.nan, 1], [np.inf, -np.inf], [0, 0]], np.float32)}
    assert_same(endpoint.infer(odd, binary=binary, outputs=outputs), {"y": run_original(path, odd)["y"]})
    none = endpoint.infer({name: x[:0] for name, x in FEEDS.items()}, binary=binary, outputs=outputs)
    assert_same(none, {"y": np.zeros((0, 2), np.float32)})


def test_every_datatype(tmp_path):
    inputs, outputs = (", ".join(f"{kind}[n, 2] {side}{name}" for name, kind in TYPES.items()) for side in "xy")
    nodes = "\n".join(f"y{name} = Identity(x{name})" for name in TYPES)
    arrays = {name: np.array([[0, 1], [100, 0], [7, 9]]).astype(triton_to_np_dtype(name)) for name in TYPES}
    with serving(saved(tmp_path, f"g ({inputs}) => ({outputs}) {{ {nodes} }}")) as endpoint:
        for binary in (True, False):
            wanted = [triton.InferRequestedOutput(f"y{name}", binary) for name in TYPES]
            found = endpoint.infer({f"x{name}": x for name, x in arrays.items()}, binary=binary, outputs=wanted)
            assert_same(found, {f"y{name}": x for name, x in arrays.items()})


def request(x=(), ids=(), **fields):
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3.5, 4], **dict(x)},
        {"name": "ids", "datatype": "INT64", "shape": [2], "data": [0, 1], **dict(ids)},
    ]
    return {"inputs": inputs, **fields}


def test_parameters_of_an_application_are_passed_over(endpoint):
    own = {"parameters": {"content_type": "np"}}
    assert endpoint.call(INFER, request(x=own, **own)) == endpoint.call(INFER, request())


def test_nested_data_is_the_same_as_flat(endpoint):
    status, flat = endpoint.call(INFER, request())
    assert status == 200 and endpoint.call(INFER, request(x={"data": [[1, 2], [3.5, 4]]})) == (200, flat)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"inputs": [', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[" * 5000, "not valid JSON"),
        (b"[]", "should be an object"),
        ({}, "inputs: Field required"),
        ({"inputs": request()["inputs"][:1]}, "'ids' is missing"),
        (request(x={"name": "z"}), "no input 'z'. It has 'x', 'ids'"),
        (request(x={"name": "ids"}), "'ids' is given twice"),
        (request(x={"datatype": "FP64"}), "'x' has the datatype FP64, not FP32"),
        (request(x={"datatype": "float"}), "'float', which is none of"),
        (request(x={"shape": [1, 4]}), "'x' has the shape [1, 4], and the model takes [-1, 2]"),
        (request(x={"shape": [4]}), "'x' has the shape [4]"),
        (request(x={"shape": [-1, 2]}), "inputs.0.shape.0"),
        (request(x={"shape": [10**30, 2]}), "4 elements, which do not fill"),
        (request(x={"data": [1, 2, 3]}), "3 elements, which do not fill"),
        (request(x={"data": [[1, 2, 3], [4]]}), "nested data that is not of its shape"),
        (request(x={"data": [1, 2, "3", 4]}), '"3", which is not FP32'),
        (request(x={"data": [1, 2, None, 4]}), "null, which is not FP32"),
        (request(x={"data": [1, 2, 1e39, 4]}), "does not fit FP32"),
        (request(x={"data": None}), "either `data` or"),
        (request(x={"parameters": {"shared_memory_region": "a"}}), "shared_memory_region' is not supported"),
        (request(ids={"data": [0.5, 1]}), "does not fit INT64"),
        (request(ids={"data": [2**70, 1]}), "does not fit INT64"),
        (request(ids={"data": [2**40, 1]}), "'ids' holds 1099511627776, which does not fit int32"),
        (request(ids={"data": [0, 99]}), "99"),
        (request(ids={"shape": [1], "data": [0]}), "'x' has 2, 'ids' has 1"),
        (request(outputs=[{"name": "z"}]), "no output 'z'"),
        (request(outputs=[{"name": "y", "parameters": {"classification": 2}}]), "classification' is not supported"),
        (request(parameters={"sequence_id": 4}), "'sequence_id' is not supported"),
    ],
)
def test_a_bad_request_is_told_why(endpoint, body, cause):
    status, answer = endpoint.call(INFER, body)
    assert status == 400 and list(answer) == ["error"] and cause in answer["error"]


@pytest.mark.parametrize(
    ("declared", "sent", "length", "cause"),
    [
        (16, 12, "{}", "binary_data_size of 16, but 12 bytes are left"),
        (12, 12, "{}", "12 bytes of binary data, but FP32 [2, 2] takes 16"),
        (16, 20, "{}", "ends with 4 bytes"),
        (16, 16, "{}000", "the body has only"),
        (16, 16, "-{}", "must be a number"),
    ],
)
def test_a_binary_part_of_the_wrong_length(endpoint, declared, sent, length, cause):
    head = json.dumps(request(x={"data": None, "parameters": {"binary_data_size": declared}})).encode()
    headers = {"Inference-Header-Content-Length": length.format(len(head))}
    status, answer = endpoint.call(INFER, head + bytes(sent), headers)
    assert status == 400 and cause in answer["error"]


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (gzip.compress(b" " * 2**20), "gzip", 413),
        (gzip.compress(json.dumps(request()).encode())[:-9], "gzip", 400),
        (b"plain", "deflate", 400),
        (b"plain", "br", 415),
    ],
    ids=["inflates past the limit", "cut short", "not compressed", "unknown"],
)
def test_bad_compression(endpoint, body, encoding, status):
    assert endpoint.call(INFER, body, {"Content-Encoding": encoding})[0] == status


def test_wrong_addresses(endpoint):
    with pytest.raises(InferenceServerException, match=r"404.*no model 'other'.*'model'"):
        endpoint.infer(FEEDS, "other")
    with pytest.raises(InferenceServerException, match=r"404.*no version '7'"):
        endpoint.infer(FEEDS, model_version="7")
    assert endpoint.call(INFER)[0] == endpoint.call("/v2/health/live", b"")[0] == 405
    assert endpoint.call("/nothing") == (404, {"error": f"There is nothing at /nothing. Use {INFER}."})
    assert INFER in endpoint.call("/v1/detect", b"")[1]["error"]["message"]


def test_a_large_request_in_json(tmp_path):
    x = RNG.normal(size=(3, 50_000)).astype(np.float32)
    with serving(saved(tmp_path, "g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }")) as endpoint:
        found = endpoint.infer({"x": x}, binary=False, outputs=[triton.InferRequestedOutput("y", False)])
        assert_same(found, {"y": -x})
        assert_same(endpoint.infer({"x": x[:, :0]}), {"y": x[:, :0]})


def test_a_bundle_goes_by_its_dotted_names_and_takes_int64(tmp_path):
    with bF.Graph() as graph:
        x, ids = bF.placeholder("float32", [2, 3], "x"), bF.placeholder("int32", [2], "ids")
        graph.add_subgraph("other", {"twice": [x * 2], "next": ids + 1}, {"batch": {"x": x, "ids": ids}})
    ipu.compile(graph, {"y": x}).save(tmp_path / "bundle")
    feeds = {"batch.x": np.ones((5, 3), np.float32), "batch.ids": np.arange(5)}
    with serving(tmp_path / "bundle", "--subgraph", "other", "--name", "owner/m") as endpoint:
        assert endpoint.call("/v2/models/owner/m")[1]["inputs"][0]["shape"] == [-1, 3]
        found = endpoint.infer(feeds, "owner/m", model_version="1")
    assert_same(found, {"twice.0": np.full((5, 3), 2, np.float32), "next": np.arange(1, 6, dtype=np.int32)})
