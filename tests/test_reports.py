import pytest

from grail.reports import Report, failed_miners, publish_report

MINER = "5" * 48


@pytest.mark.parametrize(("stake", "failed"), [(3, set()), (4, {MINER})])
def test_it_takes_a_stake_majority_of_those_who_report(net, stake, failed):
    net.subnet("silent", stake=100).commit(None)
    for name, weight, gated in [
        ("a", stake, {MINER: 390}),
        ("b", 3, {}),
        ("miner", 0, {MINER: 390}),
    ]:
        subnet = net.subnet(name, weight)
        subnet.commit(None)
        fields = {"revision": 1, "checkpoint": "0" * 64, "challenge": "0" * 64, "weights": {}}
        report = Report(hotkey=subnet.hotkey.address, window=30, miners=(), gated=gated, **fields)
        publish_report(subnet, report)
    assert failed_miners(net.owner, 90) == failed
