import numpy as np
import pytest

torch = pytest.importorskip("torch")

import ipu
from support.compiling import run


def test_a_module_is_calibrated_on_torch_tensors():
    layers = [torch.nn.Linear(4, 4, bias=False) for _ in range(4)]
    for layer, gain in zip(layers, [1, 50, 200, 1e-4]):
        layer.weight.data = torch.eye(4) * gain
    module, x = torch.nn.Sequential(*layers), torch.tensor([[40, 1, -3, 0.5]])
    (name,) = ipu.compile(module, x).subgraph().feeds
    bundle = ipu.compile(module, x, precision="float16", calibration=[{name: x.bfloat16().requires_grad_()}])
    (found,) = run(bundle, {name: x.numpy()}).values()
    np.testing.assert_allclose(found, module(x).detach(), rtol=0.01)
    assert sum(x.info.dtype == np.float16 for x in bundle.subgraph().module.weights()) == 2
