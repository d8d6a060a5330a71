import random
from collections import Counter
from itertools import product
from statistics import fmean

import numpy as np
import pytest

from grail.protocol.episode import Call, Episode, Group
from grail.protocol.policy import Market
from grail.protocol.revision import Tally, revision_for
from grail.protocol.revision.two import drift_scale, total_work
from grail.protocol.verdict import Breach, Outcome, Verdict
from tests.support.records import policy

REVISION = revision_for("mainnet", 2)
MARKET = Market(
    burn=0.9, demand=1000, group_size=4, cost_length=100, audit_tokens=1000, outlier_rate=1e-3
)
POLICY = policy(revision=2, market=MARKET)
JUNK = Verdict.rejected(0, 0, Breach(check="prompt", detail=""))


def group(*lengths):
    calls = (Call(np.zeros(10, np.int32), np.zeros(length, np.int32)) for length in lengths)
    return Group(0, tuple(Episode((call,)) for call in calls))


def accepted(*mean_margins, tokens=1000):
    return [
        Verdict(group=n, slot=0, outcome=Outcome.ACCEPTED, tokens=tokens, margin_sum=mean * tokens)
        for n, mean in enumerate(mean_margins)
    ]


def audited(groups, trial, budget=0):
    work = [REVISION.group_work(each, POLICY) for each in groups]
    sample = REVISION.audit_sample(trial.to_bytes(32), "miner", work, budget, POLICY)
    return [
        (number, slot)
        for number, points in sample.items()
        for slot in REVISION.slots_at(groups[number], points, POLICY)
    ]


def test_work_is_each_tokens_cost_rounded_down_once():
    assert total_work([(200, 1000)], 1800) == 1388
    rng = random.Random(0)
    for _ in range(100):
        calls = [(rng.randrange(50), rng.randrange(50)) for _ in range(3)]
        positions = [p for start, tokens in calls for p in range(start, start + tokens)]
        assert total_work(calls, 64) == len(positions) + sum(positions) // 64


@pytest.mark.parametrize(
    ("groups", "budget", "draws"), [(1, 10**9, 8), (50, 0, 8), (50, 2000, 20), (50, 10**9, 64)]
)
def test_an_audit_spends_its_budget_within_the_bounds(groups, budget, draws):
    sample = REVISION.audit_sample(bytes(32), "miner", [400] * groups, budget, POLICY)
    assert sum(map(len, sample.values())) == draws


def test_half_of_the_draws_follow_work_and_half_find_stubs():
    lengths = [(1, 1, 1, 1), (300, 1, 20, 90), (50, 50, 1, 150)]
    groups, trials = [group(*each) for each in lengths], 6000
    counts = Counter(slot for trial in range(trials) for slot in audited(groups, trial))
    work = np.array([[total_work([(10, n)], 100) for n in each] for each in lengths])
    for slot in product(range(3), range(4)):
        expected = (work[slot] / work.sum() + 1 / 12) / 2
        assert counts[slot] / trials / 8 == pytest.approx(expected, abs=0.006)


def test_junk_earns_less_than_leaving_it_out_wherever_it_lies():
    rng = random.Random(0)
    for _ in range(20):
        junk = set(rng.sample(list(product(range(6), range(4))), rng.choice([2, 6, 20])))
        length = rng.choice([1, 50, 400])
        groups = [group(*(length if (n, s) in junk else 50 for s in range(4))) for n in range(6)]
        work, good = sum(REVISION.group_work(each, POLICY) for each in groups), accepted(0)[0]
        audits = ([JUNK if s in junk else good for s in audited(groups, t)] for t in range(100))
        credit = fmean(REVISION.window_credit(work, audit, POLICY) for audit in audits)
        assert credit < total_work([(10, 50)] * (24 - len(junk)), 100)


def test_a_rejection_costs_four_times_its_share_of_the_draws():
    credits = [
        REVISION.window_credit(800, [JUNK] * n + accepted(*[0] * (8 - n)), POLICY) for n in range(4)
    ]
    assert credits == [800, 400, 0, 0]
    undecided = Verdict(group=0, slot=0, outcome=Outcome.UNDECIDED)
    assert REVISION.window_credit(800, [*accepted(0), undecided], POLICY) is None
    assert REVISION.window_credit(0, [], POLICY) == 0


def test_noise_decides_whether_drift_scales_credit_and_not_by_how_much():
    limit = 0.003 + 4 * 0.69 / 2000
    assert drift_scale(accepted(0, 2 * limit * 0.999), POLICY) == 1
    assert drift_scale(accepted(0.006, 0.006), POLICY) == pytest.approx(0.5)
    assert drift_scale(accepted(0.001, 0.012), POLICY) == pytest.approx((1 + 0.25) / 2)
    assert drift_scale(accepted(0.005) * 8, POLICY) == 1  # a slot's tokens are evidence once


def test_drift_costs_small_audits_what_it_costs_large_ones():
    verdicts = accepted(*np.random.default_rng(0).uniform(0.005, 0.02, 64))
    small = fmean(drift_scale(verdicts[start : start + 8], POLICY) for start in range(0, 64, 8))
    assert small == pytest.approx(drift_scale(verdicts, POLICY))


def test_a_steered_loop_is_unpaid_though_only_the_draws_by_work_find_it():
    def credit(loops, honest):
        looped = [v.model_copy(update={"steered": 1000}) for v in accepted(*[0] * loops)]
        return REVISION.window_credit(800, looped + accepted(*[0] * honest), POLICY)

    assert [credit(0, 8), credit(1, 7), credit(4, 4)] == [800, 600, 0]


def test_only_fabrication_fails_a_miner():
    def failure(verdicts):
        return REVISION.find_failure(verdicts, Tally(100, 100), POLICY, 1e-4)

    assert failure([JUNK] * 8) is None
    assert failure(accepted(0.061, 0.061)) is None
    assert failure(accepted(0.062, 0.062)).limit == pytest.approx(0.06138)


def test_the_price_is_fixed_up_to_demand_and_splitting_changes_nothing():
    assert REVISION.window_pay({"a": 250, "b": None}, POLICY) == {
        "a": pytest.approx(0.025),
        "b": None,
    }
    assert REVISION.window_pay({"a": 3000, "b": 1000}, POLICY)["a"] == pytest.approx(0.075)
    rng = random.Random(0)
    for _ in range(100):
        first, second, rival = (rng.uniform(0, 700) for _ in range(3))
        whole = REVISION.weights(
            REVISION.window_pay({"a": first + second, "r": rival}, POLICY), "o"
        )
        split = REVISION.window_pay({"a": first, "b": second, "r": rival}, POLICY)
        assert whole["a"] == pytest.approx(split["a"] + split["b"])
        assert sum(whole.values()) == pytest.approx(1)
        assert whole["o"] > 0.9 - 1e-12


def test_no_earlier_window_is_worth_more_as_a_stand_in():
    for place in range(12):
        earlier = [144.0 * (n == place) for n in range(12)]
        assert REVISION.mean_credit([None, *[0.0] * 11], 12, earlier) == 1
    assert REVISION.mean_credit([None] * 12, 12, [5.0] * 12) == 5
    assert REVISION.mean_credit([None] * 12, 12, [None] * 12) == 0
