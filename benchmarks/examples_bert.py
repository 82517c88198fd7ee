"""Pretrain the smallest BERT of graphcore/examples, unedited, on its sample text, and run it for inference.

ipu sim benchmarks/examples_bert.py EXAMPLES [ARGUMENT...]

The arguments go to its run_pretraining.py. It needs the transformers, tokenizers, datasets, scipy and tfrecord that it
pins. Mocks stand for wandb, for Horovod, which one process never calls, and for the loader of a pattern that only
saves memory.
"""

from __future__ import annotations

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import poptorch
import torch

ARGUMENTS = "--config demo_tiny_128 --training-steps 30 --disable-progress-bar true --checkpoint-output-dir saved"


def main(clone: str, *args: str) -> None:
    sys.modules.update({name: mock.Mock() for name in ("horovod", "horovod.torch", "examples_utils")})
    import transformers  # noqa: F401  (which would take a mock of wandb for the package)

    sys.modules["wandb"] = mock.Mock()
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(Path(clone, "nlp/bert/pytorch"), Path(scratch, "bert"))
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        sys.argv = ["run_pretraining.py", *ARGUMENTS.split(), *args]
        script = runpy.run_path(sys.argv[0], run_name="__main__")
        config, model, rows = script["config"], script["model"].eval(), next(script["loader"])
        size = len(config.layers_per_ipu)
        options = poptorch.Options().deviceIterations(size + 1)
        options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
        rows = [x[: size + 1] for x in rows]
        losses = poptorch.inferenceModel(model, options)(*rows)[0].float()
        model.float()
        with torch.no_grad():
            expected = torch.stack([model(*(x[None] for x in row))[0] for row in zip(*rows)])
    print(f"inference: loss {losses.mean():.3f}, within {(losses - expected).abs().max():.1e} of torch's in float32")
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
