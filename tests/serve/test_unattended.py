"""The key, the limits, readiness, and starting and stopping."""

import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("tritonclient.http")

from click.testing import CliRunner

import ipu
from ipu.cli import main
from ipu.engine.errors import poplar_unrecoverable_runtime_error
from ipu.serve.program import Program
from support.serving import held, prepared, process, saved, serving, until

INFER = "/v2/models/model/infer"
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}]}


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }")


def test_the_key_guards_all_but_health(path, monkeypatch):
    monkeypatch.setenv("IPU_API_KEY", "secret")
    with serving(path) as endpoint:
        assert endpoint.call("/v2/health/live")[0] == endpoint.call("/v2/health/ready")[0] == 200
        for key in (None, "Bearer", "Bearer secre", "Bearer secrét", "Basic secret"):
            headers = {"Authorization": key} if key else {}
            assert endpoint.call(INFER, REQUEST, headers)[0] == 401
        assert {endpoint.call(each)[0] for each in ("/metrics", "/v2", "/v2/models/model", "/v1/models")} == {401}
        assert endpoint.infer({"x": np.float32([2])}, headers={"Authorization": "Bearer secret"})["y"] == -2
    monkeypatch.setenv("IPU_API_KEY", " ")
    with pytest.raises(ipu.Error, match="IPU_API_KEY is empty"):
        prepared(path)


def test_the_size_of_a_body_is_limited(path):
    with serving(path, "--max-body", "1KiB") as endpoint:
        status, answer = endpoint.call(INFER, b"", {"Content-Length": 2**40})  # answered before any of it is sent
        assert status == 413 and "1.0 KiB" in answer["error"]
        assert endpoint.call(INFER, iter([b" " * 600] * 2))[0] == 413
        with pytest.raises(urllib.error.HTTPError, match="413"):  # it reads only after it has sent everything
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(endpoint.url + INFER, bytes(2**24))
        assert endpoint.call(INFER, REQUEST)[0] == 200


def test_the_size_of_a_result_is_limited(tmp_path):
    text = "g (float[n, 1] x) => (float[n, 1000] y) { y = MatMul(x, w) }"
    with serving(saved(tmp_path, text, w=np.ones((1, 1000), np.float32)), "--max-body", "1KiB") as endpoint:
        for count, status in [(4, 200), (5, 413)]:
            tensor = {"name": "x", "datatype": "FP32", "shape": [count, 1], "data": [1] * count}
            assert endpoint.call(INFER, {"inputs": [tensor]})[0] == status


def test_a_full_queue_answers_at_once_and_recovers(path):
    with serving(path, "--max-queue", 2) as endpoint, ThreadPoolExecutor() as pool:
        with held(endpoint):
            answers = [pool.submit(endpoint.call, INFER, REQUEST) for _ in range(2)]
            until(lambda: endpoint.metric("ipu_queue_length") == 2)
            assert endpoint.call(INFER, REQUEST)[0] == 429 and endpoint.call("/v2/health/ready")[0] == 200
        assert [answer.result()[0] for answer in answers] == [200, 200] and endpoint.call(INFER, REQUEST)[0] == 200
        until(lambda: endpoint.metric("ipu_requests_total", route="infer", status="200") == 3)
        assert endpoint.metric("ipu_requests_total", status="429") == 1


def test_an_upload_that_stalls_loses_its_place(path):
    with serving(path) as endpoint:
        endpoint.service.upload_timeout = 0.05
        assert endpoint.call(INFER, b"{", {"Content-Length": 100})[0] == 408
        assert endpoint.metric("ipu_queue_length") == 0


def test_it_is_live_but_not_ready_while_it_loads(path):
    with serving(path, loaded=False) as endpoint, endpoint.triton() as client:
        assert client.is_server_live() and not client.is_server_ready() and not client.is_model_ready("model")
        assert endpoint.call(INFER, REQUEST) == (503, {"error": "The model 'model' is still loading."})


def test_only_a_lost_device_stops_the_server(path, monkeypatch):
    def run(self, batches):
        raise errors.pop(0)

    errors = [RuntimeError("private"), poplar_unrecoverable_runtime_error("link down")]
    with serving(path) as endpoint:
        monkeypatch.setattr(Program, "run", run)
        status, answer = endpoint.call(INFER, REQUEST)
        assert status == 500 and "private" not in answer["error"] and endpoint.service.failure is None
        assert endpoint.call(INFER, REQUEST)[0] == 500 and "link down" in str(endpoint.service.failure)


def test_sigterm_finishes_the_requests_in_hand(path):
    with process(path, "--min-wait", 700, "--max-wait", 700) as (child, endpoint), ThreadPoolExecutor() as pool:
        until(lambda: endpoint.call("/v2/health/ready")[0] == 200)
        answers = [pool.submit(endpoint.call, INFER, REQUEST) for _ in range(3)]
        until(lambda: endpoint.metric("ipu_queue_length") == 3 or answers[0].done())
        child.send_signal(signal.SIGTERM)
        assert [answer.result()[1]["outputs"][0]["data"] for answer in answers] == [[-2]] * 3
        assert child.wait(30) == 0 and "Traceback" not in child.stderr.read()


def test_a_model_that_cannot_run_ends_the_process(tmp_path):
    with process(saved(tmp_path, "g (float[n, t] x) => (float[n, t] y) { y = Nonesuch(x) }")) as (child, _):
        assert child.wait(30) == 1 and "Nonesuch" in child.stderr.read()


def test_a_port_that_is_taken(path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", str(path), "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 1 and "Cannot listen on 127.0.0.1" in result.output


def test_an_option_that_would_do_nothing_is_refused(path):
    with pytest.raises(ipu.Error, match="--min-score does not apply to an ONNX file"):
        prepared(path, "--min-score", 0.5)[1]()
