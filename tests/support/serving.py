"""`ipu serve` in a thread or in a process, on a free port of the loopback, and plain ways to call it."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import onnx
import pytest

triton = pytest.importorskip("tritonclient.http")
pytest.importorskip("ipu.serve.server")

from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from ipu.cli.serve import command
from ipu.serve import server
from support.onnx_models import parse


class Endpoint:
    def __init__(self, port, service=None):
        self.port, self.service, self.url = port, service, f"http://127.0.0.1:{port}"

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def call(self, path, body=None, headers=None):
        """The status and the JSON of the answer to a GET or, with a body, to a POST."""
        body = json.dumps(body) if isinstance(body, (dict, list)) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def openai(self, key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def triton(self):
        return triton.InferenceServerClient(f"127.0.0.1:{self.port}")

    def infer(self, arrays, name="model", binary=True, **options):
        """Through Triton's client."""
        with self.triton() as client:
            result = client.infer(name, triton_inputs(arrays, binary), **options)
        return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}

    def metric(self, name, **labels):
        with self.connect() as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def triton_inputs(arrays, binary=True):
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in ((name, np.asarray(x)) for name, x in arrays.items())
    ]


def saved(folder, text, **weights):
    """The path of model.onnx."""
    onnx.save(parse(text, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def prepared(*arguments):
    """The service that these arguments give, and the function that loads its model."""
    with mock.patch.object(server, "serve") as serve:
        command.main([*map(str, arguments), "--device", "sim"], standalone_mode=False)
    return serve.call_args[0][:2]


@contextmanager
def serving(*arguments, loaded=True):
    service, load = prepared(*arguments)
    service.model = load() if loaded else None
    running = server.Server(service)
    with server.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=running.run, args=([listener],))
        endpoint = Endpoint(listener.getsockname()[1], service)
        thread.start()
        try:
            yield endpoint
        finally:
            running.should_exit = True
            thread.join()
            if service.model:
                service.model.close()


@contextmanager
def process(*arguments, **variables):
    """The process, and its endpoint as soon as it listens."""
    words = [sys.executable, "-m", "ipu", "serve", *map(str, arguments), "--port", "0", "--device", "sim"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env={**os.environ, **variables}) as child:
        try:
            line = child.stderr.readline()
            assert line.startswith("Listening on http://127.0.0.1:"), line + child.stderr.read()
            yield child, Endpoint(int(re.findall(r"\d+", line)[-1]))
        finally:
            child.kill()


@contextmanager
def held(endpoint):
    """The device runs nothing inside this block."""
    with endpoint.service.model._device.lock:
        yield
