import subprocess
import sys

import pytest

pytest.importorskip("torch")

SCRIPT = """
import torch
import poptorch
import poptorch.optim
from poptorch.optim import AdamW
from poptorch.enums import OutputMode

assert AdamW is poptorch.optim.AdamW and OutputMode is poptorch.OutputMode


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x, y=None):
        guess = self.layer(x)
        return (guess, torch.nn.functional.mse_loss(guess, y)) if self.training else guess


options = poptorch.Options().deviceIterations(4).randomSeed(0)
x = torch.randn(800, 1)
loader = poptorch.DataLoader(options, torch.utils.data.TensorDataset(x, 3 * x + 1), batch_size=2, shuffle=True)
model = Line()
training = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=0.05))
for batch in loader:
    training(*batch)
training.detachFromDevice()
print(round(poptorch.inferenceModel(model.eval())(torch.tensor([[2.0]])).item(), 2))
"""


def test_an_unmodified_script_trains_and_infers(tmp_path):
    (tmp_path / "line.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "-m", "ipu", "sim", tmp_path / "line.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "7.0\n", "")
