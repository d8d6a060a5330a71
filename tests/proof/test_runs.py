import numpy as np
import pytest
import torch

from grail.model.scoring import Scores
from grail.proof.draw import DrawProof
from grail.proof.v6 import ProofV6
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


def steered(*arguments):
    return PROOF.steered_tokens(scores(*arguments))


def test_text_in_doubt_and_short_episodes_have_no_runs():
    assert steered(LENGTH, {5: 7}) == steered(0, {5: 7}, 63) == 0


def test_a_loop_that_the_draw_led_to_is_paid():
    assert steered(40, {10: 0.5, 39: 1.4}) == 0


@pytest.mark.parametrize("margins", [{39: 4}, {3: 4}, dict.fromkeys(range(35, 40), 0.9)])
def test_a_loop_after_outliers_or_many_near_ties_is_steered(margins):
    assert LENGTH - 40 <= steered(40, margins) <= LENGTH - 36


def test_honest_text_saves_up_no_allowance_for_steering():
    assert steered(1000, {999: 2.5}) >= LENGTH - 1000


def test_an_outlier_costs_no_run_before_it_or_long_after():
    assert steered(0, {2000: 4}) == 48
    assert steered(1000, {500: 4}) == 0


def test_revision_one_counts_nothing_and_so_its_verdicts_keep_their_keys():
    assert ProofV6(PROOF.sampling, PROOF.stop_ids).steered_tokens(scores(40, {39: 4})) == 0
    assert "steered" not in Verdict(group=0, slot=0, outcome=Outcome.ACCEPTED).model_dump()


def test_a_count_always_fits_a_verdict_and_is_stored():
    rng, counts = np.random.default_rng(0), set()
    for _ in range(200):
        length = int(rng.integers(1, 400))
        logprobs = -rng.exponential(10 ** rng.uniform(-6, 0), length).astype(np.float32)
        margins = torch.from_numpy(rng.exponential(2, length) * (rng.random(length) < 0.02))
        count = PROOF.steered_tokens(
            Scores(None, None, torch.from_numpy(logprobs), margins=margins)
        )
        verdict = Verdict(group=0, slot=0, outcome=Outcome.ACCEPTED, tokens=length, steered=count)
        assert Verdict.model_validate_json(verdict.model_dump_json()).steered == count
        counts.add(count)
    assert len(counts) > 20
