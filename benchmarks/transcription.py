"""Whisper on the simulator against transformers, from samples to tokens with timestamps, on the same cores.

python benchmarks/transcription.py AUDIO... [--model NAME]
"""

from __future__ import annotations

import argparse
import os
from functools import partial

import numpy as np
import torch
import transformers
from timing import in_turns, ratio, spread

from ipu.data.audio import read_recording
from ipu.jobs.transcription import DEFAULT_MODEL, Transcriber


def main(files: list[str], name: str, rounds: int) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    extract, end = transformers.WhisperFeatureExtractor.from_pretrained(name), model.config.eos_token_id

    def peer(samples: np.ndarray) -> list[int]:
        padding = "longest" if len(samples) > extract.n_samples else "max_length"
        options = {"truncation": False, "padding": padding, "return_attention_mask": True, "return_tensors": "pt"}
        return model.generate(**extract(samples, sampling_rate=16000, **options), return_timestamps=True)[0].tolist()

    with Transcriber(name, device="sim") as transcriber:
        for path in files:
            with open(path, "rb") as file:
                samples = read_recording(file)
            ours, theirs = (
                [x for x in ids if x < end] for ids in (transcriber.transcribe(samples).token_ids, peer(samples))
            )
            times = in_turns({"ours": partial(transcriber.transcribe, samples), "peer": partial(peer, samples)}, rounds)
            print(
                f"{len(samples) / 16000:.0f} s of audio, {len(ours)} tokens, the same: {ours == theirs}; "
                f"{spread(times['ours'])} s, {ratio(times['peer'], times['ours'])} times transformers' speed"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    main(given.audio, given.model, given.rounds)
