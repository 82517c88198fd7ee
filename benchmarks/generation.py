"""Generation on the simulator against transformers and llama.cpp, in float32 on the same cores.

python benchmarks/generation.py [--model NAME] [--max-length 512] [--gguf FILE]

--gguf is the same model as a float32 GGUF file, for the llama-bench on PATH, whose cache is float16.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import time
from typing import Any, Callable

import numpy as np
from timing import ratio, spread

import ipu

PROMPT, NEW, CORES = 32, 48, len(os.sched_getaffinity(0))


def prompts(batch: int, length: int = PROMPT) -> list[list[int]]:
    """New ones each time, so that no slot holds their start."""
    return np.random.default_rng().integers(100, 10_000, (batch, length)).tolist()


def step_times(generator: ipu.Generator, count: int, length: int = PROMPT) -> list[float]:
    """The first is until the first token. Every slot computes in a step, even if its text has ended."""
    times: list[float] = []
    while len(times) < count:
        for prompt in prompts(generator.batch, length):
            generator.submit(generator.request(prompt, max_new_tokens=count))
        times = []
        while generator.busy:
            start = time.perf_counter()
            while not generator.step():
                pass
            times.append(time.perf_counter() - start)
    return times


def ours(generator: ipu.Generator) -> float:
    return generator.batch / statistics.mean(step_times(generator, NEW)[1:])


def transformers_rate(name: str) -> Callable[[int], float]:
    import torch
    import transformers

    torch.set_num_threads(CORES)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def rate(batch: int) -> float:
        ids, ticks = torch.tensor(prompts(batch)), []

        def tick(ids: Any, scores: Any) -> Any:
            ticks.append(time.perf_counter())
            return scores

        options = {"min_new_tokens": NEW, "max_new_tokens": NEW, "do_sample": False, "logits_processor": [tick]}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return batch * (NEW - 1) / (ticks[-1] - ticks[0])

    return rate


def llama_rate(gguf: str) -> float:
    options = f"-p 0 -n {NEW} -d {PROMPT} -r 1 -t {CORES} -o json".split()
    done = subprocess.run(["llama-bench", "-m", gguf, *options], check=True, capture_output=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def main(name: str, max_length: int, gguf: str | None, rounds: int) -> None:
    start = time.perf_counter()
    one = ipu.Generator(name, max_length=max_length, device="sim")
    print(f"ready after {time.perf_counter() - start:.1f} s")
    times = [1000 * each for each in step_times(one, min(max_length - PROMPT, 480))[1:]]
    print(f"ms for a token: the first 50 {spread(times[:50], 1)}, the last 50 of {len(times)} {spread(times[-50:], 1)}")
    held = sum(x.weight.stored.nbytes for x in one.bundle.subgraph("decode").source.variables)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"the process peaks at {peak / 1e6:.0f} MB, {peak / held:.2f} times weights and cache")
    print(f"first token after 256 of a prompt: {spread([step_times(one, 1, 256)[0] for _ in range(3)])} s")
    eight, peer = ipu.Generator(name, max_length=max_length, batch=8, device="sim"), transformers_rate(name)
    runs = {"batch 1": lambda: ours(one), "batch 8": lambda: ours(eight), "transformers": lambda: peer(1)}
    runs.update({"llama.cpp": lambda: llama_rate(gguf)} if gguf else {})
    rates = dict(zip(runs, zip(*[[run() for run in runs.values()] for _ in range(rounds + 1)][1:])))
    for key, values in rates.items():
        print(f"{key}: {spread(values, 1)} tokens/s; our batch 1 has {ratio(rates['batch 1'], values)} times")
    print(f"batch 8 has {ratio(rates['batch 8'], rates['batch 1'])} times batch 1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--gguf")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    main(given.model, given.max_length, given.gguf, given.rounds)
