import math

import pytest
from grail.protocol.judging import Tally, find_failure
from grail.verify.checks import check_reward
from grail.verify.verifier import rejected

from grail.envs.base import Grade
from tests.support.records import policy


@pytest.mark.parametrize(
    ("claimed", "clock_share", "check"),
    [
        (0.9, 0.01, None),
        (0.1, 1, None),  # we ran out of time, and the miner need not have
        (0.1, 0.5, None),  # a slower miner may have
        (0.1, 0.01, "timed_reward"),  # so pleading a timeout does not excuse skipping the grader
        (0.1, None, "reward"),
        (math.nan, 1, "reward"),
    ],
)
def test_only_our_own_clock_excuses_a_claim(claimed, clock_share, check):
    breach = check_reward(claimed, Grade(0.9, True, clock_share=clock_share), relative=0)
    assert (breach and breach.check) == check


@pytest.mark.parametrize(("clock_share", "fails"), [(0.01, False), (None, True)])
def test_a_timed_reward_costs_credit_and_never_fails_a_miner(clock_share, fails):
    breach = check_reward(0.1, Grade(0.9, True, clock_share=clock_share), relative=0)
    verdicts = [rejected(group, 0, breach) for group in range(64)]
    assert bool(find_failure(verdicts, Tally(), policy())) == fails
