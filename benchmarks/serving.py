"""`ipu serve` over loopback with Triton's client, against a Session and a plain ONNX Runtime endpoint.

    python benchmarks/serving.py minilm [--tokens 32] [--batch 32] [--rounds 5]
    python benchmarks/serving.py soak [--requests 100000]

The clients share the machine's cores with the server. The peer has the same web stack and the same codec, and runs
each request as it comes, in a thread.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import onnx
import psutil
import tritonclient.http.aio as triton
from huggingface_hub import hf_hub_download
from timing import in_turns, ratio, spread

import ipu

CLIENTS, MIN_WAIT = 32, 1e-3
NAMES = ("input_ids", "attention_mask", "token_type_ids")


def peer(path):
    import onnxruntime
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.responses import Response
    from starlette.routing import Route

    from ipu.serve import server, tensors

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]

    async def infer(request):
        _, arrays = tensors.decode(await request.body(), request.headers.get(tensors.HEADER_LENGTH))
        results = dict(zip(names, await run_in_threadpool(session.run, None, arrays)))
        parts = tensors.encode({}, results, dict.fromkeys(names, True))
        return Response(b"".join(parts), headers={tensors.HEADER_LENGTH: str(len(parts[0]))})

    listener = server.listen("127.0.0.1", 0)
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}\nReady", file=sys.stderr, flush=True)
    app = Starlette(routes=[Route("/v2/models/m/infer", infer, methods=["POST"])])
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75)).run([listener])


@contextmanager
def started(*words):
    """The process and its port, once it is ready."""
    with subprocess.Popen([sys.executable, *map(str, words)], stderr=subprocess.PIPE, text=True) as child:
        try:
            port = int(re.findall(r"\d+", child.stderr.readline())[-1])
            assert any(line.startswith("Ready") for line in child.stderr), "the server did not start"
            yield child, port
        finally:
            child.terminate()


def served(source, *options):
    return started("-m", "ipu", "serve", source, "--name", "m", "--port", 0, "--device", "sim", *options)


def tensors_of(feeds):
    return [triton.InferInput(name, list(x.shape), "INT64").set_data_from_numpy(x) for name, x in feeds.items()]


async def ask_all(port, requests, check):
    """Each of the clients sends its next request as soon as it has an answer."""

    async def ask(client):
        for number, feeds in waiting:
            check(number, await client.infer("m", tensors_of(feeds)))

    waiting = enumerate(requests)
    async with triton.InferenceServerClient(f"127.0.0.1:{port}", conn_limit=CLIENTS) as client:
        await asyncio.gather(*(ask(client) for _ in range(CLIENTS)))


async def metric(port, name):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        return sum(map(float, re.findall(rf"^{name} (\S+)", await response.text(), re.MULTILINE)))


async def lone(port, feeds, count, is_ours=True):
    """The milliseconds of each request, and what is left of them after its wait and the device's run."""
    totals, added = [], []
    async with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        for _ in range(count + 1):
            before = await metric(port, "ipu_step_seconds_sum") if is_ours else 0
            await asyncio.sleep(0.02)
            start = time.perf_counter()
            await client.infer("m", tensors_of(feeds))
            totals.append(1e3 * (time.perf_counter() - start))
            run = await metric(port, "ipu_step_seconds_sum") - before if is_ours else 0
            added.append(totals[-1] - 1e3 * (run + MIN_WAIT))
    return totals[1:], added[1:]


def minilm(tokens, batch, rounds):
    path, count = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), 10 * CLIENTS
    ids = np.random.default_rng(0).integers(1000, 30000, (count, tokens))
    arrays = dict(zip(NAMES, (ids, np.ones_like(ids), np.zeros_like(ids))))

    def cut(size):
        return [{name: x[start : start + size] for name, x in arrays.items()} for start in range(0, count, size)]

    bundle, batches, rows = ipu.compile(path, shapes={"input_ids": (batch, tokens)}), cut(batch), cut(1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundle.save(folder / "bundle")
        session = stack.enter_context(ipu.Session(bundle, device="sim"))
        expected = np.concatenate([result.last_hidden_state for result in session.stream(batches)])
        servers = {
            "ipu serve, the bundle": served(folder / "bundle"),
            "ipu serve, the ONNX file": served(path),
            "ONNX Runtime endpoint": started(__file__, "peer", path),
        }
        ports = {name: stack.enter_context(server)[1] for name, server in servers.items()}

        def check(number, result):
            assert abs(result.as_numpy("last_hidden_state")[0, 0] - expected[number, 0]).max() < 1e-3

        runs = {name: lambda port=port: asyncio.run(ask_all(port, rows, check)) for name, port in ports.items()}
        runs = {"Session": lambda: [*map(session.run, batches)], **runs}
        in_turns(runs, 1)
        times = in_turns(runs, rounds)
        print(f"{CLIENTS} clients, rows of {tokens} tokens, a batch of {batch} for the Session and the bundle")
        for name, seconds in times.items():
            rate = spread([count / each for each in seconds], 0)
            print(f"{name}: {rate} rows a second, {ratio(times['Session'], seconds)} of the Session's")
        for name, port in ports.items():
            is_ours = name.startswith("ipu")
            totals, added = asyncio.run(lone(port, rows[0], 20, is_ours))
            print(f"{name}: a lone request takes {spread(totals)} ms" + f", of which {spread(added)} added" * is_ours)


async def drop(port, rng):
    """Leave in the middle of the body, or as soon as it is sent, or with the answer half read."""
    body = json.dumps({"inputs": [{"name": "ids", "datatype": "INT64", "shape": [9], "data": [1] * 9}]}).encode()
    head = f"POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    (reader, writer), way = await asyncio.open_connection("127.0.0.1", port), rng.integers(3)
    writer.write(head + (body if way else body[:20]))
    await (reader.read(10) if way == 2 else writer.drain())
    writer.transport.abort()


def soak(total):
    """Each answer is compared with its request's own rows of a table."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(50_000, 16)).astype(np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (int64[n] ids) => (float[n, 16] y) { y = Gather(table, ids) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))

    async def tenth(port):
        requests = [{"ids": rng.integers(len(table), size=rng.integers(1, 12))} for _ in range(total // 10)]

        def check(number, result):
            right.append(np.array_equal(result.as_numpy("y"), table[requests[number]["ids"]]))
            if number % 20 == 0:
                leavers.append(asyncio.ensure_future(drop(port, rng)))

        await ask_all(port, requests, check)
        await asyncio.gather(*leavers[-total // 200 :])

    right, leavers, memory = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/m.onnx")
        with served(f"{folder}/m.onnx", "--batch", 32) as (child, port):
            rates = []
            for _ in range(10):
                start = time.perf_counter()
                asyncio.run(tenth(port))
                rates.append(total / 10 / (time.perf_counter() - start))
                memory.append(psutil.Process(child.pid).memory_info().rss / 2**20)
            left = asyncio.run(metric(port, "ipu_queue_length"))
    print(f"{sum(right):,} of {total:,} answers are right, beside {len(leavers):,} clients that left")
    print(f"{statistics.median(rates):,.0f} requests a second, and {left:.0f} left in the queue")
    print("MiB after each tenth:", " ".join(f"{size:.1f}" for size in memory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["minilm", "soak", "peer"])
    parser.add_argument("path", nargs="?", help="the ONNX file, for the peer")
    for option, default in {"--tokens": 32, "--batch": 32, "--rounds": 5, "--requests": 100_000}.items():
        parser.add_argument(option, type=int, default=default)
    given = parser.parse_args()
    if given.what == "minilm":
        minilm(given.tokens, given.batch, given.rounds)
    elif given.what == "soak":
        soak(given.requests)
    else:
        peer(given.path)
