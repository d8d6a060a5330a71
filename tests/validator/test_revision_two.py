import pytest

from grail.protocol.verdict import Outcome
from tests.support.net import Net


@pytest.fixture
def net(tmp_path, tiny, provers):
    return Net(tmp_path, tiny, provers, revision=2, group_size=4)


def test_an_honest_miner_is_credited_with_its_work(net):
    validator = net.validator()
    miner, context, groups = net.honest_work("miner")
    net.submit(miner, context, groups)
    audit = net.audit_of(net.report(validator), "miner")
    assert {verdict.outcome for verdict in audit.verdicts} == {Outcome.ACCEPTED}
    assert audit.credit == sum(context.revision.group_work(g, context.policy) for g in groups) > 16
