import threading

import pytest

from grail.network.local.store import FolderBucket
from grail.protocol.verdict import Outcome, Verdict
from grail.reports import MinerAudit, Report, publish_report, read_consensus

MINER = "5" * 48


def publish(net, name, stake, window=30, gated=(), credit=32.0, rewards=(1.0,), copies=1):
    subnet = net.subnet(name, stake)
    subnet.commit(None)
    verdicts = tuple(
        Verdict(group=0, slot=slot, outcome=Outcome.ACCEPTED, reward=reward)
        for slot, reward in enumerate(rewards)
    )
    report = Report(
        hotkey=subnet.hotkey.address,
        window=window,
        revision=1,
        checkpoint="0" * 64,
        challenge="0" * 64,
        miners=(MinerAudit(hotkey=MINER, credit=credit, verdicts=verdicts),) * copies,
        gated=dict.fromkeys(gated, 390),
        weights={},
    )
    publish_report(subnet, report)
    return subnet


@pytest.mark.parametrize(("stake", "is_majority"), [(103, False), (104, True)])
def test_it_takes_a_majority_of_all_permitted_stake(net, stake, is_majority):
    net.subnet("silent", stake=100)
    publish(net, "a", stake, gated=[MINER], rewards=(0.0, 1.0), copies=3)
    publish(net, "b", 3)
    publish(net, "no-permit", 0, gated=[MINER], rewards=(0.0,))
    consensus = read_consensus(net.owner, 90)
    assert consensus.failed == ({MINER} if is_majority else set())
    assert consensus.rewards == ({30: {(MINER, 0): 0.0}} if is_majority else {})
    assert consensus.reporting_stake == (stake + 3) / (stake + 103)


@pytest.mark.parametrize(("stake", "credit"), [(1, 0), (10_000, 0.32)])
def test_a_small_validator_decides_nothing_when_no_other_report_is_readable(net, stake, credit):
    large = publish(net, "large", 1_000_000 - stake)
    [key] = large.store.keys("reports/")
    large.store.write(key, b"damaged")
    publish(net, "small", stake, gated=[MINER], credit=1e30, copies=3)
    consensus = read_consensus(net.owner, 60)
    assert (consensus.failed, consensus.rewards) == (set(), {})
    assert consensus.credit.get(MINER, 0) == pytest.approx(credit)


def test_credit_is_the_mean_of_recent_windows_by_stake(net):
    for window, credit in [(30, 1.0), (60, 32.0), (90, None), (120, 16.0)]:
        publish(net, "a", 3, window, credit=credit)
    publish(net, "b", 1, 120, credit=32.0)
    assert read_consensus(net.owner, 150).credit == {MINER: pytest.approx(0.75 * 16 + 0.25 * 32)}


def test_a_validator_whose_bucket_hangs_is_not_waited_for(net, monkeypatch):
    hanging, released, read = publish(net, "slow", 1), threading.Event(), FolderBucket.read
    publish(net, "a", 3, gated=[MINER])

    def reading(bucket, key, limit):
        if hanging.hotkey.address in key:
            released.wait()
        return read(bucket, key, limit)

    monkeypatch.setattr(FolderBucket, "read", reading)
    monkeypatch.setattr("grail.reports._READ_SECONDS", 1)
    consensus = read_consensus(net.owner, 60)
    released.set()
    assert (consensus.failed, consensus.reporting_stake) == ({MINER}, 0.75)
