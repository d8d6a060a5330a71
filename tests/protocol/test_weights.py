import random

import pytest
from grail.protocol.weights import compute_weights

from grail.protocol.constants import MAINNET
from tests.support.records import vectors

CAPPED = [case for case in vectors("v5/weights.json")["cases"] if case["cap_enabled"]]


def mean_credit(case, hotkey):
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
    credits = {hotkey: mean_credit(case, hotkey) for hotkey in case["hotkeys"]}
    weights = compute_weights(credits, "h0" if 0 in case["uids"] else None, MAINNET)
    assert [weights[hotkey] for hotkey in case["hotkeys"]] == pytest.approx(
        case["weights"], abs=1e-9
    )


def test_weights_sum_to_one_burn_nine_tenths_and_follow_credit():
    rng = random.Random(0)
    for _ in range(200):
        credits = {str(n): rng.uniform(0, 6000) for n in range(rng.randrange(30))}
        weights = compute_weights(credits, "owner", MAINNET)
        assert sum(weights.values()) == pytest.approx(1)
        assert weights["owner"] >= 0.9 - 1e-12
        ranked = [weights[hotkey] for hotkey in sorted(credits, key=credits.get)]
        assert ranked == sorted(ranked)
