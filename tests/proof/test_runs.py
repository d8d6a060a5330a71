import numpy as np
import pytest
import torch

from grail.model.scoring import Scores
from grail.proof.draw import DrawProof
from grail.proof.runs import Runs
from grail.protocol.verdict import Outcome, Verdict
from tests.support.records import sampling

LIMIT, LENGTH = 0.69, 2048
PROOF = DrawProof(sampling(max_tokens=LENGTH), frozenset({2}))


def scores(loop_start, margins=(), length=LENGTH):
    """An episode that is in doubt up to `loop_start`, with these margins, in limits by position."""
    logprobs, values = torch.zeros(2, length)
    logprobs[:loop_start] = -5
    for position, limits in dict(margins).items():
        values[position] = limits * LIMIT
    return Scores(None, None, logprobs, margins=values, drawn=torch.zeros(length))


def test_text_in_doubt_and_short_episodes_have_no_runs():
    assert PROOF.runs(scores(LENGTH, {5: 7})) == PROOF.runs(scores(0, {5: 7}, 63)) == Runs()


def test_a_loop_that_the_draw_led_to_is_paid():
    assert PROOF.runs(scores(40, {10: 0.5, 39: 1.4})).steered == 0


@pytest.mark.parametrize("margins", [{39: 4}, {3: 4}, dict.fromkeys(range(35, 40), 0.9)])
def test_a_loop_after_outliers_or_many_near_ties_is_steered(margins):
    assert LENGTH - 40 <= PROOF.runs(scores(40, margins)).steered <= LENGTH - 36


def test_honest_text_saves_up_no_allowance_for_steering():
    assert PROOF.runs(scores(1000, {999: 2.5})).steered >= LENGTH - 1000


def test_a_run_before_the_outlier_is_paid():
    assert PROOF.runs(scores(0, {2000: 4})).steered == 48


def test_a_loop_buys_no_outliers():
    outliers = dict.fromkeys(range(5), 1.1)
    assert PROOF.check_sampling(scores(LENGTH, outliers))["draw"] is None
    assert PROOF.check_sampling(scores(40, outliers))["draw"].value == 5


def test_runs_always_fit_a_verdict():
    rng = np.random.default_rng(0)
    for _ in range(200):
        length = int(rng.integers(1, 400))
        logprobs = -rng.exponential(10 ** rng.uniform(-6, 0), length).astype(np.float32)
        margins = torch.from_numpy(rng.exponential(2, length) * (rng.random(length) < 0.02))
        runs = PROOF.runs(Scores(None, None, torch.from_numpy(logprobs), margins=margins))
        verdict = Verdict(group=0, slot=0, outcome=Outcome.ACCEPTED, tokens=length, **vars(runs))
        assert 1 <= verdict.counted <= length
        assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict
