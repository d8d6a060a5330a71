"""The batch and the demand, for a trainer that takes 20 s, and a second for 10,000 of work."""

from types import SimpleNamespace

import pytest

from grail.protocol.constants import LOCAL, MAINNET
from grail.rl.config import TrainConfig
from grail.trainer.appetite import Appetite

MARKET = SimpleNamespace(group_size=16, cost_length=2000)
POLICY = SimpleNamespace(
    market=MARKET, require_market=lambda: MARKET, sampling=SimpleNamespace(max_tokens=2000)
)
CAPACITY = (189 - 20) * 10_000


def windows(appetite, count, supply=10**6, work=10_000, slowdown=1):
    """Feed it up to `supply` groups a window, and return the demand after each."""
    demands = []
    for _ in range(count):
        size = appetite.groups(POLICY)
        works = [work] * min(size, supply)
        appetite.record(POLICY, works, len(works) == size, 20 + slowdown * sum(works) / 10_000)
        demands.append(appetite.demand(POLICY))
    return demands


def test_the_batch_grows_to_the_windows_time_and_demand_settles_there():
    appetite = Appetite(TrainConfig(), MAINNET)
    assert appetite.groups(POLICY) == 8
    demands = windows(appetite, 30)
    assert appetite.groups(POLICY) * 10_000 == pytest.approx(CAPACITY, rel=0.02)
    assert set(demands[12:]) == {demands[-1]} and demands[-1] == pytest.approx(CAPACITY, rel=0.11)
    assert windows(appetite, 12, slowdown=2)[-1] == pytest.approx(CAPACITY / 2, rel=0.11)


@pytest.mark.parametrize("config", [TrainConfig(), TrainConfig(trainer_groups_per_step=32)])
def test_miners_that_hold_back_or_send_short_groups_cannot_lower_demand(config):
    appetite = Appetite(config, MAINNET)
    settled = windows(appetite, 20)[-1]
    assert min(windows(appetite, 30, supply=3, work=100) + windows(appetite, 30, 0)) == settled


@pytest.mark.parametrize(
    ("config", "constants"),
    [(TrainConfig(trainer_groups_per_step=8), MAINNET), (TrainConfig(), LOCAL)],
)
def test_a_set_batch_and_a_local_chain_need_no_clock(config, constants):
    appetite = Appetite(config, constants)
    assert windows(appetite, 3, slowdown=1000) == [80_000] * 3 and appetite.groups(POLICY) == 8


def test_a_restart_keeps_the_demand_until_most_windows_say_otherwise():
    appetite = Appetite(TrainConfig(trainer_groups_per_step=8), MAINNET)
    appetite.go_on_from(500_000)
    assert windows(appetite, 8) == [500_000] * 6 + [80_000] * 2


def test_revision_one_keeps_its_batch():
    appetite = Appetite(TrainConfig(), MAINNET)
    windows(appetite, 5)
    assert appetite.groups(SimpleNamespace(market=None)) == 8
