import pytest

torch = pytest.importorskip("torch")

from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, MultiStepLR

from ipu.builder.optimizers import cosine
from ipu.jobs.training.config import Config, Data, Model, Optimizer, Training


def torch_rates(steps, peak, scheduler, *arguments, **options):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], peak), []
    schedule = scheduler(optimizer, *arguments, **options)
    for _ in range(steps):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return torch.tensor(rates, dtype=torch.float64)


@pytest.mark.parametrize("warmup", [0, 3, 500])
@pytest.mark.parametrize(
    "schedule, steps, decay",
    [
        ("cosine", 90, (CosineAnnealingLR, 90)),
        ("step", 90, (MultiStepLR, [60, 80])),
        ("step", 10, (MultiStepLR, [7, 9])),
        ("constant", 9, (MultiStepLR, [])),
    ],
)
def test_a_runs_rate_is_torchs_decay_times_its_warm_up(schedule, steps, decay, warmup):
    config = Config(Data(), Model(), Optimizer(0.3, schedule=schedule, warmup_steps=warmup), Training(steps))
    rise = torch_rates(steps, 1.0, LinearLR, 1 / (warmup + 1), total_iters=warmup)
    expected = torch_rates(steps, 0.3, *decay) * rise
    assert [config.learning_rate(step) for step in range(steps)] == pytest.approx(expected.tolist())


def test_without_overlap_the_cosine_follows_the_warm_up():
    rise = torch_rates(4, 0.3, LinearLR, 1 / 4, total_iters=3)
    fall = torch_rates(17, 0.3, CosineAnnealingLR, 16, eta_min=0.02)
    assert [*map(cosine(0.3, 20, warmup=4, final=0.02), range(21))] == pytest.approx([*rise.tolist(), *fall.tolist()])
