import numpy as np
import pytest
import torch

from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores
from grail.proof.draw import DrawProof, allowed_outliers
from grail.protocol.episode import Call
from tests.support.models import CPU, random_tokens
from tests.support.records import sampling

STOP, LIMIT = 2, 0.69
PROOF = DrawProof(sampling(max_tokens=4000), frozenset({STOP}))


def breach(length, margins, drawn_stop=None):
    """Judge an episode that has these margins, in limits by position."""
    values, drawn = torch.zeros(2, length)
    for position, limits in margins.items():
        values[position] = limits * LIMIT
    if drawn_stop is not None:
        drawn[drawn_stop] = STOP
    scores = Scores(None, None, torch.full((length,), -0.5), margins=values, drawn=drawn)
    return PROOF.check_sampling(scores)["draw"]


def test_the_outliers_allowed_grow_with_length_and_with_drift_over_its_limit():
    assert [allowed_outliers(n, 1e-3, 0.2) for n in (1, 100, 1000, 16_000)] == [1, 3, 6, 33]
    assert allowed_outliers(1000, 1e-3, 3) == allowed_outliers(1000, 9e-3, 1) == 22
    assert allowed_outliers(1000, 1e-3, 100) == allowed_outliers(1000, 0.02, 1)


def test_outliers_at_the_policys_rate_seldom_reject():
    rng = np.random.default_rng(0)
    for tokens, rate in zip(
        rng.integers(1, 2**17, 30), 10 ** rng.uniform(-6, -1.7, 30), strict=True
    ):
        counts = rng.binomial(tokens, rate, 20_000)
        assert (counts > allowed_outliers(int(tokens), rate, 0)).mean() < 5e-4


def test_one_outlier_too_many_rejects_and_fails_nobody():
    assert breach(1000, dict.fromkeys(range(6), 2)) is None
    found = breach(1000, dict.fromkeys(range(7), 2))
    assert (found.value, found.limit, found.conclusive) == (7, 6, False)


def test_a_gross_margin_rejects_alone():
    assert breach(1000, {5: 7.9}) is None
    assert breach(1000, {5: 8.1}).position == 5


def test_a_stop_that_is_made_up_or_passed_over_is_no_free_outlier():
    assert breach(1000, {999: 0.9}) is breach(1000, {5: 0.9}, drawn_stop=5) is None
    assert not breach(1000, {999: 1.1}).conclusive
    assert breach(1000, {999: 8.1}).conclusive
    assert "passes over a stop" in breach(1000, {5: 1.1}, drawn_stop=5).detail
    assert breach(4000, {3999: 1.1}) is None  # the limit ended it


@pytest.mark.parametrize("length", [8, 100, 4000])
def test_junk_is_fabrication(length):
    assert breach(length, dict.fromkeys(range(length - 1), 2)).conclusive


def test_the_scoring_pass_names_the_draw_that_was_passed_over(tiny):
    model, tokens = LanguageModel(CPU), random_tokens(np.random.default_rng(0), 12)
    model.load(tiny)
    [wrong] = PROOF.score(model, [Call(tokens, tokens[:1], seed=1)], "sglang")
    [right] = PROOF.score(model, [Call(tokens, wrong.drawn.int().numpy(), seed=1)], "sglang")
    assert wrong.margins.item() > right.margins.item() == 0


def test_a_made_up_stop_is_no_free_outlier_in_any_call_of_an_episode():
    proof = DrawProof(sampling(max_tokens=100, temperature=1), frozenset({0}))
    margins = torch.zeros(150)
    scores = Scores(None, None, torch.full((150,), -0.5), margins=margins, drawn=torch.ones(150))
    margins[19] = 2 * proof.tolerances.margin
    assert proof.check_sampling(scores, [30, 100, 20]) == {"draw": None}
    breach = proof.check_sampling(scores, [20, 100, 30])["draw"]
    assert (breach.position, breach.conclusive) == (19, False) and "stop" in breach.detail
    margins[19] *= 5
    assert proof.check_sampling(scores, [20, 100, 30])["draw"].conclusive
