"""Random programs with masks, against NumPy."""

import numpy as np
import pytest

import ipu
from support.masked_programs import STEPS, random_feeds, random_program
from support.onnx_models import assert_same

SEEDS = range(80)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_numpys_results(seed):
    program, rng = random_program(seed), np.random.default_rng(seed)

    with ipu.Session(ipu.compile(program.model(), bounded=True), device="sim") as session:
        for feeds in (random_feeds(rng) for _ in range(8)):
            assert_same(dict(session.run(feeds)), {x.name: x.value(feeds) for x in program.outputs}, 0, 0)


def test_the_programs_have_every_kind_of_step():
    assert {step for seed in SEEDS for step in random_program(seed).steps} == set(STEPS)
