"""Run the PopTorch tutorials of graphcore/examples, unedited, under `ipu sim`, and count those that reach their end.

python benchmarks/poptorch_tutorials.py EXAMPLES [WORD...]

EXAMPLES is a clone, which is left as it is. A WORD selects the scripts with it in their path. Each gets random data
and small random networks in place of its downloads, and epochs of one step. Install their requirements first,
and for the graph tutorials put python/ of PopTorch Geometric on the path, as poptorch_geometric.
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
tutorials/pytorch/vit_model_training/walkthrough_code_only.py
tutorials/pytorch_geometric/1_at_a_glance/1_at_a_glance_code_only.py
tutorials/pytorch_geometric/2_a_worked_example/2_a_worked_example_code_only.py
tutorials/pytorch_geometric/3_small_graph_batching_with_padding/3_small_graph_batching_with_padding_code_only.py
tutorials/pytorch_geometric/4_small_graph_batching_with_packing/4_small_graph_batching_with_packing_code_only.py
tutorials/pytorch_geometric/5_large_graph_sampling/5_large_graph_sampling_code_only.py
tutorials/pytorch_geometric/6_heterogeneous_graphs/6_heterogeneous_graphs_code_only.py
tutorials/popvision/reading_pvti_files/poptorch_mnist.py
tutorials/popvision/system_analyser_instrumentation/poptorch_mnist.py
tutorials/popvision/system_analyser_instrumentation/poptorch_mnist_complete.py
simple_applications/pytorch/bert/bert_inference.py
simple_applications/pytorch/mnist/mnist_poptorch_code_only.py --epochs 1
simple_applications/pytorch_lightning/shakespeare-rnn/train.py --epochs 1 --ipus 1 --text-file README.md
feature_examples/pytorch/custom_op/poptorch_custom_op.py
feature_examples/pytorch/custom_op/leaky_relu_example/run_leaky_relu.py 1 -2
feature_examples/pytorch/octconv/octconv_example.py --epochs 1 --batches-per-step 2
feature_examples/pytorch/popdist/popdist_training.py --epochs 1 --batch-size 8
tech_notes_code/available_memory/pytorch_demo.py --batch-size 2
"""
VIT = "google/vit-base-patch16-224-in21k"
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


def supply_x_rays() -> None:
    import datasets
    import torch
    import torchvision
    import transformers
    from optimum.graphcore import IPUConfig

    os.makedirs("chest-xray-nihcc/images")
    rows = [f"{index}.png,{'AB'[index % 2]}" for index in range(80)]
    Path("chest-xray-nihcc/Data_Entry_2017_v2020.csv").write_text("\n".join(["Image Index,Finding Labels", *rows]))
    for index in range(len(rows)):
        torchvision.utils.save_image(torch.rand(3, 32, 32), f"chest-xray-nihcc/images/{index}.png")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(VIT)
    extractor = types.SimpleNamespace(size=32, image_mean=[0.5] * 3, image_std=[0.5] * 3, save_pretrained=print)
    transformers.AutoFeatureExtractor.from_pretrained = lambda name: extractor
    IPUConfig(
        ipus_per_replica=2, layers_per_ipu=[1, 1], gradient_accumulation_steps=3, inference_device_iterations=2
    ).save_pretrained("Graphcore/vit-base-ipu")
    datasets.load_metric = lambda *_: types.SimpleNamespace(compute=lambda **_: {"roc_auc": 0})


def supply_graphs() -> None:
    import torch
    from torch_geometric import datasets
    from torch_geometric.data import Data, HeteroData, InMemoryDataset

    def graph(nodes: int, y: torch.Tensor, **more: Any) -> Any:
        edges = torch.randint(nodes, [2, nodes])
        return Data(torch.rand(nodes, 7), torch.cat([edges, edges.flip(0)], 1), y=y, **more)

    def citations() -> list[Any]:
        masks = {f"{part}_mask": torch.rand(400) < 0.5 for part in ("train", "val", "test")}
        return [graph(400, torch.arange(400) % 3, **masks)]

    def molecule(y: torch.Tensor) -> Any:
        atoms = int(torch.randint(6, 10, []))
        return graph(atoms, y, z=torch.ones(atoms).long(), pos=torch.rand(atoms, 3))

    def films() -> list[Any]:
        data = HeteroData(movie={"x": torch.rand(1000, 7), "y": torch.arange(1000) % 3})
        data["movie"].train_mask = torch.arange(1000) < 20
        for kind in ("director", "actor"):
            edges = torch.stack([torch.arange(1000), torch.arange(1000) % 500])
            data[kind].x = torch.rand(500, 7)
            data["movie", "to", kind].edge_index, data[kind, "to", "movie"].edge_index = edges, edges.flip(0)
        return [data]

    def dataset(make: Any) -> Any:
        def load(*_: Any, transform: Any = None, **others: Any) -> Any:
            result = InMemoryDataset(None, transform)
            result.data, result.slices = result.collate(make())
            return result

        return load

    torch.manual_seed(0)
    datasets.Planetoid, datasets.IMDB = dataset(citations), dataset(films)
    datasets.TUDataset = dataset(lambda: [molecule(torch.tensor([index % 2])) for index in range(188)])
    datasets.QM9 = dataset(lambda: [molecule(torch.rand(1, 19)) for _ in range(256)])
    os.makedirs("data")


def run_here(script: str, *args: str) -> None:
    if "/vit_" in script:
        supply_x_rays()
    elif Path(script).name[0].isdigit():
        supply_graphs()
    else:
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
        for source in Path(folder).glob("**/leaky_relu_custom_op.cpp"):
            build = f'eval "$({shlex.quote(sys.executable)} -m ipu build-ops --env)" && make'
            subprocess.run(build, shell=True, cwd=source.parent, capture_output=True)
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
