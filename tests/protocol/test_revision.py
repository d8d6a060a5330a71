import random
from collections import Counter
from math import comb

import pytest

from grail.proof import PROOFS
from grail.protocol.revision import Tally, revision_for, unbroken_run
from grail.protocol.revision.one import allowed_rejections
from grail.protocol.verdict import Breach, Outcome, Verdict
from tests.support.records import policy, sampling, vectors

ACCEPTED, REJECTED, UNDECIDED = Outcome
REVISION = revision_for("mainnet", 1)
CAPPED = [case for case in vectors("v5/weights.json")["cases"] if case["cap_enabled"]]


def find_failure(audit, earlier):
    return REVISION.find_failure(audit, earlier, policy(), PROOFS["v6"].honest_rejection_rate)


def verdicts(*outcomes, **fields):
    wrong = {"breaches": (Breach(check="reward", detail=""),)}
    return [
        Verdict(group=n, slot=0, outcome=o, **(wrong if o == REJECTED else {}) | fields)
        for n, o in enumerate(outcomes)
    ]


def test_credit_is_capped_and_then_scaled_by_the_pass_rate():
    audit = verdicts(ACCEPTED, ACCEPTED, ACCEPTED, REJECTED)
    assert REVISION.window_credit(10 * 16, audit, policy()) == 120
    assert REVISION.window_credit(313 * 16, audit, policy()) == 3750
    assert REVISION.window_credit(0 * 16, [], policy()) == 0
    assert REVISION.window_credit(10 * 16, verdicts(ACCEPTED, UNDECIDED), policy()) is None


def test_a_mean_credit_counts_absence_as_zero_and_leaves_out_the_undecided():
    assert REVISION.mean_credit([100, None, 200], judged_windows=4) == 100
    assert REVISION.mean_credit([None], judged_windows=1) == REVISION.mean_credit([], 0) == 0


@pytest.mark.parametrize(("proof", "rate"), [("v6", 0.01), ("v5", 0.1)])
@pytest.mark.parametrize("trials", [1, 4, 24, 96, 768])
def test_the_allowance_is_the_binomial_tail(trials, proof, rate):
    def beyond(count):
        return sum(
            comb(trials, k) * rate**k * (1 - rate) ** (trials - k)
            for k in range(count + 1, trials + 1)
        )

    allowed = allowed_rejections(trials, PROOFS[proof].honest_rejection_rate)
    assert beyond(allowed) < 1e-6 <= beyond(allowed - 1)


def test_one_rejection_fails_nobody_and_a_record_of_them_does():
    audit = verdicts(REJECTED, ACCEPTED, ACCEPTED, ACCEPTED)
    assert find_failure(audit, Tally()) is None
    assert find_failure(audit, Tally(40, 10)).check == "rejections"
    assert find_failure(verdicts(ACCEPTED), Tally(40, 10)) is None


def test_rollouts_of_one_group_are_one_trial():
    group = verdicts(REJECTED) * 16
    assert Tally.of(group + verdicts(UNDECIDED, UNDECIDED)[1:]) == Tally(1, 1)


def test_a_conclusive_breach_fails_the_miner():
    breach = Breach(check="prompt", detail="", conclusive=True)
    assert find_failure(verdicts(REJECTED, breaches=(breach,)), Tally()) == breach


def test_small_margins_fail_a_miner_when_pooled():
    drifting = verdicts(*[ACCEPTED] * 64, tokens=100, margin_sum=0.15)
    steered = verdicts(*[ACCEPTED] * 64, tokens=100, margin_sum=3)
    assert find_failure(drifting, Tally()) is None
    assert find_failure(steered, Tally()).check == "draw"


def test_leaving_the_draw_costs_half_of_the_work_that_it_may_have_spared():
    accepted = verdicts(*[ACCEPTED] * 63, tokens=1000)
    for check, lost in [("draw", 3), ("logprobs", 1)]:
        cut = verdicts(REJECTED, tokens=2000, breaches=(Breach(check=check, detail=""),))
        assert (
            REVISION.window_credit(
                4 * 16,
                accepted + cut,
                policy(sampling=sampling(max_tokens=8000), context_length=9000),
            )
            == 64 - lost
        )


def test_strained_stops_are_evidence_and_v5s_likelihood_checks_are_not():
    unlikely = (Breach(check="distribution", detail=""),)
    assert Tally.of(verdicts(ACCEPTED, strained_stop=True)) == Tally(1, 1)
    assert Tally.of(verdicts(REJECTED, breaches=unlikely)) == Tally(1, 0)


@pytest.mark.parametrize(
    ("numbers", "credited"),
    [([], 0), ([1, 2], 0), ([0, 1, 3], 2), ([3, 0, 1], 2), (range(400), 400)],
)
def test_credit_covers_the_unbroken_run(numbers, credited):
    assert unbroken_run(numbers) == credited


def test_the_budget_is_shared_by_claim_within_its_bounds():
    assert REVISION.audit_sizes({"big": 60_000, "one": 1, "none": 0}, policy()) == {
        "big": 64,
        "one": 7,
        "none": 0,
    }
    sizes = REVISION.audit_sizes({str(n): 313 for n in range(255)} | {"small": 1}, policy())
    assert (sizes["0"], sizes["small"]) == (8, 4)


def test_a_sample_has_its_size_and_is_spread_over_groups():
    rng = random.Random(0)
    for _ in range(200):
        groups = rng.randint(1, 100)
        size = rng.randint(1, min(64, 16 * groups))
        sample = REVISION.audit_sample(rng.randbytes(32), "miner", [16] * groups, size, policy())
        counts = [len(set(slots)) for slots in sample.values()]
        assert sum(counts) == size
        assert len(sample) == min(size, groups)
        assert max(counts) - min(counts) <= 1


def test_no_slot_is_safe_from_the_audit():
    hits = Counter(
        (group, slot)
        for n in range(4000)
        for group, slots in REVISION.audit_sample(
            n.to_bytes(2), "miner", [16] * 8, 4, policy()
        ).items()
        for slot in slots
    )
    assert len(hits) == 8 * 16
    assert min(hits.values()) > 80 and max(hits.values()) < 175


def public_credit(case, hotkey):
    """v5 extrapolates from the windows that it checked to those in which the miner was active."""
    results = [
        result
        for window, result in case["results"].get(hotkey, {}).items()
        if int(window) > case["target_window"] - 360
    ]
    if not results or any(result["had_failure"] for result in results):
        return 0
    mean = sum(result["estimated_unique"] for result in results) / len(results)
    return mean * case["windows_active"][hotkey] / 12


@pytest.mark.parametrize("case", CAPPED, ids=lambda case: case["note"])
def test_the_formula_is_the_public_networks(case):
    credits = {hotkey: public_credit(case, hotkey) for hotkey in case["hotkeys"]}
    weights = REVISION.weights(credits, "h0" if 0 in case["uids"] else None)
    assert [weights[hotkey] for hotkey in case["hotkeys"]] == pytest.approx(
        case["weights"], abs=1e-9
    )


def test_weights_sum_to_one_burn_nine_tenths_and_follow_credit():
    rng = random.Random(0)
    for _ in range(200):
        credits = {str(n): rng.uniform(0, 6000) for n in range(rng.randrange(30))}
        weights = REVISION.weights(credits, "owner")
        assert sum(weights.values()) == pytest.approx(1)
        assert weights["owner"] >= 0.9 - 1e-12
        ranked = [weights[hotkey] for hotkey in sorted(credits, key=credits.get)]
        assert ranked == sorted(ranked)
