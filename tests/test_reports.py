import threading

import pytest

from grail.network.local.store import FolderBucket
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.reports import MinerAudit, Report, publish_report, read_consensus, read_report
from tests.support.records import MARKET

MINER = "5" * 48


def publish(
    net, name, stake, window=30, gated=(), credit=32.0, rewards=(1.0,), copies=1, **changes
):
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
    publish_report(subnet, report.model_copy(update=changes))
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


def test_credit_in_work_has_no_cap_and_a_minority_cannot_raise_it(net):
    for name, stake, credit in [("a", 4, 8e6), ("b", 3, 4e6), ("liar", 1, 1e300)]:
        publish(net, name, stake, credit=credit, format=2, revision=2, market=MARKET)
    assert read_consensus(net.owner, 60).credit == {
        MINER: pytest.approx((4 * 8e6 + 3 * 4e6 + 8e6) / 8)
    }


def test_the_largest_report_that_miners_can_cause_is_within_its_limits(net):
    breach = Breach(check="termination", detail="x" * 60, value=1 / 3, limit=1 / 3, position=99_999)
    verdict = Verdict(group=16_383, slot=127, outcome=Outcome.REJECTED, breaches=(breach,) * 3)
    audit = MinerAudit(
        hotkey=MINER, credit=0.0, verdicts=(verdict,) * 64, failure=breach, work=0, share=0.0
    )
    subnet = publish(net, "a", 1, format=2, revision=2, market=MARKET, miners=(audit,) * 256)
    assert len(read_report(subnet.store, subnet.hotkey.address, 30).miners) == 256
