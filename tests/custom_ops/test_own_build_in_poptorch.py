"""PopTorch models with ops from a library that is loaded with ctypes."""

import pytest

torch = pytest.importorskip("torch")

from ipu.sim import poptorch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_library")]


class Student(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
        self.teacher = torch.nn.Parameter(torch.tensor([4.0, 8.0]), requires_grad=False)

    def forward(self, x, factor):
        average = {"what": "accumulate", "n": 5}
        poptorch.custom_op([self.teacher, self.weight, factor], "Mark", "own", 1, [self.weight], average)
        (y,) = poptorch.custom_op([self.weight, x], "Product", "own", 1, [x])
        return poptorch.identity_loss(y, "sum")


def test_training_through_one_op_while_another_whose_result_is_unused_keeps_an_average():
    module = Student()
    model = poptorch.trainingModel(module, optimizer=poptorch.optim.SGD([module.weight], lr=0.125))
    assert model(torch.tensor([3.0, 1.0]), torch.tensor([0.75])).item() == 7
    model.copyWeightsToHost()
    assert (module.weight.tolist(), module.teacher.tolist()) == ([0.25, 1.5], [3.25, 6.5])
