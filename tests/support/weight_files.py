"""Safetensors files in the forms that large models are published in."""

import json

import numpy as np
from safetensors.numpy import load_file

INDEX = "model.safetensors.index.json"


def write_raw(path, header, data=b""):
    """A file with exactly this header, which is JSON text or a dict."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def round_to_bfloat16(array):
    """The float32 values whose lower halves are zero."""
    return (array.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def shard_as_bfloat16(source, folder, metadata=None):
    """Write the float32 file `source` as three bfloat16 shards in `folder`, and return the values that they hold."""
    tensors, weight_map = load_file(source), {}
    folder.mkdir(exist_ok=True)
    for number in range(3):
        shard, header, data = f"model-{number + 1:05}-of-00003.safetensors", {"__metadata__": metadata}, b""
        for name in sorted(tensors)[number::3]:
            halves = tensors[name].reshape(-1).view("<u2")[1::2].tobytes()
            offsets = [len(data), len(data) + len(halves)]
            header[name] = {"dtype": "BF16", "shape": tensors[name].shape, "data_offsets": offsets}
            weight_map[name], data = shard, data + halves
        write_raw(folder / shard, header, data)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return {name: round_to_bfloat16(value) for name, value in tensors.items()}
