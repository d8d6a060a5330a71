import numpy as np
import pytest

from grail.trainer.outliers import RewardComparison, Trial


def play(miners, windows, chance, comparison=None, envs=("a",), seed=0):
    """Yield each window's outliers. `miners` has each one's audited groups, and so its credit."""
    comparison, rng = comparison or RewardComparison(), np.random.default_rng(seed)
    for window in range(windows):
        comparison.add(
            [
                Trial(miner, env, float(draw < rate))
                for miner, groups in miners.items()
                for env in envs
                if (rate := chance(miner, env, window)) is not None
                for draw in rng.random(groups)
            ]
        )
        yield comparison.outliers(miners)


def equal(count, groups=8):
    return dict.fromkeys(map(str, range(count)), groups)


@pytest.mark.parametrize("rate", [0.002, 0.3])
def test_honest_miners_of_any_size_stay_for_thousands_of_windows(rate):
    miners = {"large": 64, "a": 16, "b": 4, "c": 4, "d": 1}
    assert not any(play(miners, 3000, lambda *_: rate))


def test_rewards_are_compared_within_a_window_and_an_environment():
    def chance(miner, env, window):
        is_absent = {"0": window < 150, "1": window >= 150, "2": env == "hard"}.get(miner)
        return None if is_absent else window / 600 + 0.5 * (env == "easy")

    assert not any(play(equal(8), 300, chance, envs=("easy", "hard")))


@pytest.mark.parametrize(("rate", "side"), [(0.19, "below"), (0.52, "above")])
def test_a_miner_that_moves_its_success_is_named_and_comes_back_when_it_stops(rate, side):
    miners, comparison = equal(4, groups=64), RewardComparison()
    *_, last = play(miners, 30, lambda m, *_: rate if m == "0" else 0.3, comparison)
    assert last == {"0": f"its audited rewards in a are {side} the others'"}
    after = list(play(miners, 500, lambda *_: 0.3, comparison, seed=1))
    assert set().union(*after) == {"0"} and not after[-1]


@pytest.mark.parametrize("colluders", [{"x": 32, "y": 31}, equal(60, groups=1)], ids=len)
def test_colluders_with_under_half_of_the_credit_shift_nobody_else(colluders):
    miners = {"a": 48, "b": 16} | colluders
    found = list(play(miners, 300, lambda m, *_: 0.0 if m in colluders else 0.3))
    assert set().union(*found) == set(found[-1]) == set(colluders)


def test_of_two_equal_miners_that_differ_neither_is_left_out():
    assert not any(play(equal(2), 100, lambda m, *_: 0.1 if m == "0" else 0.9))


def test_opposite_shifts_in_two_environments_do_not_cancel():
    def chance(miner, env, _):
        return {"a": 0.3, "b": 0.7}[env] if miner == "0" else 0.5

    *_, last = play(equal(4), 80, chance, envs=("a", "b"))
    assert set(last) == {"0"}


def test_a_miner_that_has_long_gone_is_forgotten_and_the_others_keep_their_records():
    def chance(miner, _, window):
        return {"0": None if window else 0.3, "4": 0.1}.get(miner, 0.3)

    comparison = RewardComparison()
    found = list(play(equal(5), 490, chance, comparison))
    assert all(set(outliers) == {"4"} for outliers in found[100:])
    assert list(comparison._idle) == ["1", "2", "3", "4"]
