import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu.jobs.generation.sampling import Sampler


def distribution(logits, temperature, top_k, top_p):
    """By brute force, as (token, probability), likeliest first."""
    ranked = sorted(enumerate(map(float, logits)), key=lambda pair: -pair[1])
    ranked = [pair for pair in ranked if not 0 < top_k <= len(ranked) or pair[1] >= ranked[top_k - 1][1]]
    weights = np.exp([(logit - ranked[0][1]) / temperature for _, logit in ranked])
    count = next((n for n in range(1, len(ranked)) if top_p < 1 and weights[:n].sum() >= top_p * weights.sum()), None)
    return [(token, weight / weights[:count].sum()) for (token, _), weight in zip(ranked[:count], weights)]


def choose(sampler, logits, candidates, fetched):
    ids = (len(logits) - 1 - np.argsort(-logits[::-1], kind="stable"))[:candidates]  # a device may break ties so
    total = np.exp((logits.astype(float) - logits.max()) * sampler.sharpness).sum()
    return sampler.choose(logits[ids], ids, total, lambda: fetched.append(1) or logits)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    logits=st.lists(st.integers(-12, 12), min_size=1, max_size=30),
    candidates=st.integers(1, 12),
    temperature=st.sampled_from([0.25, 1, 2, 64]),
    top_k=st.sampled_from([0, 0, 1, 3, 10, 100]),
    top_p=st.sampled_from([1, 1, 0, 0.313, 0.907]),
    seed=st.integers(0, 1000),
)
def test_a_draw_picks_what_it_would_from_all_the_logits(logits, candidates, temperature, top_k, top_p, seed):
    logits = np.float32(logits) / 2
    tokens, chances = zip(*distribution(logits, temperature, top_k, top_p))
    expected = tokens[np.searchsorted(np.cumsum(chances), np.random.default_rng(seed).random())]
    assert choose(Sampler(temperature, top_k, top_p, seed), logits, candidates, []) == expected
    assert choose(Sampler(), logits, candidates, []) == logits.argmax()


@pytest.mark.parametrize(
    ("options", "fetches"),
    [({"temperature": 0}, False), ({"top_k": 7}, False), ({"top_p": 0.5}, False), ({"top_k": 30}, True), ({}, True)],
)
def test_the_logits_are_fetched_only_when_the_candidates_do_not_decide(options, fetches):
    sampler, fetched = Sampler(**{"temperature": 1, "seed": 0, **options}), []
    for _ in range(200):
        choose(sampler, -np.arange(100, dtype=np.float32) / 5, 9, fetched)
    assert bool(fetched) == fetches
    assert len(fetched) < 60 or "top_k" in options
