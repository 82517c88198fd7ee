"""PyTorch's own samples of its ops and layers, as modules. Import it only after torch is known to be there."""

import itertools
import random

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten

from support.torch_modules import Applied

OPS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
LAYERS = {
    f"{info.module_cls.__name__}": info for info in module_db if info.module_cls.__module__.startswith("torch.nn")
}


def _is_plain(values):
    tensors = [x for x in tree_flatten(values)[0] if torch.is_tensor(x)]
    kinds = (torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
    fits = (x.is_floating_point() or not x.numel() or x.long().abs().max() < 2**31 for x in tensors)
    return tensors and all(x.layout == torch.strided and x.dtype in kinds for x in tensors) and all(fits)


def _applied(calls, most):
    """Up to `most` of those that torch takes, and whose tensors an IPU could hold."""
    taken = []
    for function, args, kwargs in random.Random(0).sample(calls, len(calls)):
        module = Applied(function, [(args, kwargs)]).eval()
        try:
            if _is_plain(module.examples()) and _is_plain(module(*module.examples())):
                taken.append((function, args, kwargs))
        except (RuntimeError, ValueError, TypeError, IndexError):
            continue
        if len(taken) == most:
            break
    return taken


def op_module(name, dtype, most):
    """One module that makes several calls of the op, or None."""
    torch.manual_seed(0)
    op = OPS[name]
    samples = itertools.islice(op.sample_inputs("cpu", dtype), 100) if dtype in op.supported_dtypes("cpu") else ()
    taken = _applied([(op.op, (x.input, *x.args), x.kwargs) for x in samples], most)
    return Applied(op.op, [call[1:] for call in taken]) if taken else None


def layer_modules(name, most):
    torch.manual_seed(0)
    info, calls = LAYERS[name], []
    for x in info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False):
        if x.forward_input is not None:
            layer = info.module_cls(*x.constructor_input.args, **x.constructor_input.kwargs)
            calls.append((layer, x.forward_input.args, x.forward_input.kwargs))
    return [Applied(layer, [call]) for layer, *call in _applied(calls, most)]
