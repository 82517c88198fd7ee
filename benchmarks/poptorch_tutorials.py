"""Run the PopTorch tutorials of graphcore/examples, unedited, under `ipu sim`, and count those that reach their end.

python benchmarks/poptorch_tutorials.py EXAMPLES [WORD...]

EXAMPLES is a clone, which is left as it is. A WORD selects the scripts with it in their path. Each gets random data
and small random networks in place of its downloads, and epochs of one step. Install their requirements first.
"""

from __future__ import annotations

import itertools
import os
import shlex
import shutil
import string
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

# Under tutorials/, with arguments. A walkthrough.py has the same code as its _code_only twin.
SCRIPTS = """
tutorials/pytorch/basics/walkthrough_code_only.py
tutorials/pytorch/efficient_data_loading/tuto_data_loading.py --synthetic-data
tutorials/pytorch/efficient_data_loading/walkthrough_code_only.py
tutorials/pytorch/finetuning_bert/Fine-tuning-BERT.py
tutorials/pytorch/mixed_precision/walkthrough_code_only.py --execution-half --optimizer-half \
    --stochastic-rounding --partials-half
tutorials/pytorch/observing_tensors/anchor_tensor_example.py
tutorials/pytorch/pipelining/mnist_pipeline.py --epochs 1 --device-iterations 1
tutorials/pytorch/pipelining/walkthrough_code_only.py
tutorials/popvision/reading_pvti_files/poptorch_mnist.py
tutorials/popvision/system_analyser_instrumentation/poptorch_mnist.py
simple_applications/pytorch/bert/bert_inference.py
simple_applications/pytorch/mnist/mnist_poptorch_code_only.py --epochs 1
simple_applications/pytorch_lightning/shakespeare-rnn/train.py --epochs 1 --ipus 1 --text-file README.md
feature_examples/pytorch/custom_op/poptorch_custom_op.py
feature_examples/pytorch/octconv/octconv_example.py --epochs 1 --batches-per-step 2
feature_examples/pytorch/popdist/popdist_training.py --epochs 1 --batch-size 8
tech_notes_code/available_memory/pytorch_demo.py --batch-size 2
"""
NOTEBOOK = "efficient_data_loading/walkthrough"  # which ends at once if it is run as a file


def shorten_epochs() -> None:
    import poptorch

    loader = poptorch.DataLoader
    start, batches = loader.__init__, loader.__iter__
    loader.__init__ = lambda self, *args, **named: start(self, *args, **{**named, "num_workers": 0})
    loader.__iter__ = lambda self: itertools.islice(batches(self), 1)
    loader.__len__ = lambda self: 1


def supply_images() -> None:
    import torch
    import torchvision

    class Images(torchvision.datasets.FakeData):
        classes = tuple(string.digits)

        def __getitem__(self, index: int) -> tuple[Any, int]:
            image = torch.randint(256, self.image_size, dtype=torch.uint8)
            return self.transform(torchvision.transforms.functional.to_pil_image(image)), index % 10

    def dataset(shape: tuple[int, ...]) -> Any:
        return lambda *_, transform, **others: Images(60000, shape, transform=transform)

    torchvision.datasets.MNIST = torchvision.datasets.FashionMNIST = dataset((1, 28, 28))
    torchvision.datasets.CIFAR10 = dataset((3, 32, 32))
    resnext = torchvision.models.resnext50_32x4d
    torchvision.models.resnext50_32x4d = lambda **_: resnext()
    os.makedirs("images", exist_ok=True)
    torchvision.utils.save_image(torch.rand(3, 28, 28), "images/trousers.jpg")


def supply_bert() -> None:
    import datasets
    import transformers

    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    Path("vocab.txt").write_text("\n".join(words))
    for kind in (transformers.BertTokenizer, transformers.BertTokenizerFast):
        tokenizer = kind("vocab.txt", max_input_chars_per_word=1)
        kind.from_pretrained = lambda *_, tokenizer=tokenizer, **others: tokenizer
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind: Any, name: str, config: Any = None) -> Any:
        if os.path.isdir(name):
            return load(kind, name)
        config = config or transformers.BertConfig(num_hidden_layers=2)
        config.update({"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": len(words)})
        return kind(config)

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    row = {"title": "", "context": "a b c", "question": "b", "answers": {"text": ["c"], "answer_start": [4]}}

    def split(size: int) -> Any:
        return datasets.Dataset.from_dict({"id": list(map(str, range(size))), **{k: [row[k]] * size for k in row}})

    datasets.load_dataset = lambda *_, **others: {"train": split(10017), "validation": split(8)}
    datasets.load_metric = lambda name: types.SimpleNamespace(compute=lambda **_: {})


def run_here(script: str, *args: str) -> None:
    shorten_epochs()
    (supply_bert if "bert" in script else supply_images)()
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if NOTEBOOK not in script:
        module.__file__ = script
    sys.argv, sys.path[0] = [script, *args], os.getcwd()
    exec(compile(Path(script).read_text(), script, "exec"), vars(module))


def runs(script: Path, args: list[str]) -> bool:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        folder = shutil.copytree(script.parent, Path(home, *script.parts[-2:-1]))
        command = [sys.executable, "-m", "ipu", "sim", os.path.abspath(__file__), "--here", folder / script.name, *args]
        environment = {**os.environ, "HOME": home, "MPLBACKEND": "agg"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    print(
        "FAILS" if done.returncode else "runs ", *script.parts[-2:], f"({time.monotonic() - began:.0f} s)", flush=True
    )
    if done.returncode:
        print(*done.stderr.splitlines()[-12:], sep="\n")
    return not done.returncode


def main(clone: str, *words: str) -> None:
    chosen = [shlex.split(line) for line in SCRIPTS.strip().splitlines() if any(x in line for x in words or [""])]
    outcomes = [runs(Path(clone, "tutorials", script), args) for script, *args in chosen]
    print(f"{sum(outcomes)} of {len(outcomes)} run")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    run_here(*sys.argv[2:]) if sys.argv[1] == "--here" else main(*sys.argv[1:])
