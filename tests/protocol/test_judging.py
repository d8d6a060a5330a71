from math import comb

import pytest
from grail.protocol.judging import Tally, allowed_rejections, find_failure, tally, window_credit

from grail.protocol.constants import MAINNET
from grail.protocol.verdict import Breach, Outcome, Verdict
from tests.support.records import policy, sampling

ACCEPTED, REJECTED, UNDECIDED = Outcome


def verdicts(*outcomes, **fields):
    wrong = {"breaches": (Breach(check="reward", detail=""),)}
    return [
        Verdict(group=n, slot=0, outcome=o, **(wrong if o == REJECTED else {}) | fields)
        for n, o in enumerate(outcomes)
    ]


def test_credit_is_capped_and_then_scaled_by_the_pass_rate():
    audit = verdicts(ACCEPTED, ACCEPTED, ACCEPTED, REJECTED)
    assert window_credit(10, audit, sampling(), MAINNET) == 120
    assert window_credit(313, audit, sampling(), MAINNET) == 3750
    assert window_credit(0, [], sampling(), MAINNET) == 0
    assert window_credit(10, verdicts(ACCEPTED, UNDECIDED), sampling(), MAINNET) is None


@pytest.mark.parametrize("trials", [1, 4, 24, 96, 768])
def test_the_allowance_is_the_binomial_tail(trials):
    def beyond(count):
        return sum(
            comb(trials, k) * 0.01**k * 0.99 ** (trials - k) for k in range(count + 1, trials + 1)
        )

    allowed = allowed_rejections(trials, "v6")
    assert beyond(allowed) < 1e-6 <= beyond(allowed - 1)


def test_one_rejection_fails_nobody_and_a_record_of_them_does():
    audit = verdicts(REJECTED, ACCEPTED, ACCEPTED, ACCEPTED)
    assert find_failure(audit, Tally(), policy()) is None
    assert find_failure(audit, Tally(40, 10), policy()).check == "rejections"
    assert find_failure(verdicts(ACCEPTED), Tally(40, 10), policy()) is None


def test_rollouts_of_one_group_are_one_trial():
    group = verdicts(REJECTED) * 16
    assert tally(group + verdicts(UNDECIDED, UNDECIDED)[1:]) == Tally(1, 1)


def test_a_conclusive_breach_fails_the_miner():
    breach = Breach(check="prompt", detail="", conclusive=True)
    assert find_failure(verdicts(REJECTED, breaches=(breach,)), Tally(), policy()) == breach


def test_small_margins_fail_a_miner_when_pooled():
    drifting = verdicts(*[ACCEPTED] * 64, tokens=100, margin_sum=0.15)
    steered = verdicts(*[ACCEPTED] * 64, tokens=100, margin_sum=3)
    assert find_failure(drifting, Tally(), policy()) is None
    assert find_failure(steered, Tally(), policy()).check == "draw"


def test_leaving_the_draw_costs_half_of_the_work_that_it_may_have_spared():
    accepted = verdicts(*[ACCEPTED] * 63, tokens=1000)
    for check, lost in [("draw", 3), ("logprobs", 1)]:
        cut = verdicts(REJECTED, tokens=2000, breaches=(Breach(check=check, detail=""),))
        assert window_credit(4, accepted + cut, sampling(max_tokens=8000), MAINNET) == 64 - lost


def test_strained_stops_are_evidence_and_v5s_likelihood_checks_are_not():
    unlikely = (Breach(check="distribution", detail=""),)
    assert tally(verdicts(ACCEPTED, strained_stop=True)) == Tally(1, 1)
    assert tally(verdicts(REJECTED, breaches=unlikely)) == Tally(1, 0)
