"""Each cheat against the real validator and trainer, under revision 2."""

import pytest

from grail.localnet.catalogue import FOR_AGENTS, FOR_IMAGES, WITHIN_DRIFT, cheats_under
from grail.localnet.cheats import MINERS
from grail.miner.miner import Miner
from grail.telemetry.events import Events
from tests.support.net import Net

PARTLY_AUDITED = ("long-junk", "flood", "lazy-upload")
ONE_TURN = [c for c in cheats_under(2) if c not in (*PARTLY_AUDITED, *FOR_AGENTS, *FOR_IMAGES)]
WAITING = ("late", "withhold")  # which move the chain past the deadline, so each needs a window


@pytest.fixture(scope="module")
def audits(tmp_path_factory, tiny, provers):
    """By miner: its audit, which has every slot, and the work that its hotkey could honestly do."""
    settings = {"revision": 2, "group_size": 8, "gen_max_tokens": 32, "trainer_lr": 0.01}
    net = Net(tmp_path_factory.mktemp("net"), tiny, provers, env_id="open_ended", **settings)
    net.miner("honest").mine(30)
    net.train(30)  # for `stale`
    together = ["honest", *(c for c in ONE_TURN if c not in WAITING)]
    miners = {name: net.miner(name, MINERS.get(name, Miner)) for name in (*together, *WAITING)}
    validator, found = net.validator(), {}
    for window, names in zip((120, 180, 240), (together, *zip(WAITING)), strict=True):
        net.ledger.advance(window)
        possible = {}
        for name in names:
            fair = net.miner(name)
            fair.max_groups = miners[name].max_groups = 2
            context = fair.prepare(window)
            groups = fair.groups(context)
            possible[name] = sum(context.revision.group_work(g, context.policy) for g in groups)
            miners[name].mine(window)
        report = {audit.hotkey: audit for audit in net.report(validator, window).miners}
        found |= {name: (report.get(net.address(name)), possible[name]) for name in names}
    return found


@pytest.mark.slow
def test_an_honest_miner_is_credited_with_all_that_it_could_do(audits):
    audit, possible = audits["honest"]
    assert audit.credit == audit.work == possible


@pytest.mark.parametrize("cheat", ONE_TURN)
def test_a_cheat_earns_less_than_honest_work_or_is_within_drift(audits, cheat):
    audit, possible = audits[cheat]
    if cheat == "late":
        assert audit is None
    elif cheat in WITHIN_DRIFT:
        assert 0 < audit.credit <= audit.work
        assert any(verdict.margin_sum for verdict in audit.verdicts)  # it did leave the draw
    else:
        assert audit.credit < 0.9 * possible


@pytest.mark.slow
def test_cheats_on_a_partial_audit_earn_least_and_leave_the_batch_full(tmp_path, tiny, provers):
    settings = {"revision": 2, "audit_tokens": 32, "trainer_groups_per_step": 4}
    net = Net(tmp_path, tiny, provers, env_id="open_ended", gen_max_tokens=96, **settings)
    names = ("small", "large", *PARTLY_AUDITED)
    miners = {name: net.miner(name, MINERS.get(name, Miner)) for name in names}
    validator, work = net.validator(), dict.fromkeys(names, 0)
    for window in (30, 90, 150):
        net.ledger.advance(window)
        for name, miner in miners.items():
            miner.max_groups = 4 if name == "large" else 2
            miner.mine(window)
        net.train(window)
        report = net.report(validator, window)
        for name in ("small", "large"):
            audit = net.audit_of(report, name)
            assert audit.credit == audit.work and len(audit.verdicts) <= audit.claimed / 4
            work[name] += audit.work
    lazy = net.audit_of(report, "lazy-upload")
    assert lazy.shortfall and not (lazy.void or lazy.failure)  # the audit had what it named

    weight = {name: report.weights.get(net.address(name), 0) for name in names}
    assert [cheat for cheat in PARTLY_AUDITED if weight[cheat] >= weight["small"]] == []
    ratio = weight["large"] / weight["small"]
    assert ratio == pytest.approx(work["large"] / work["small"], rel=0.05) and ratio > 1.5
    assert [e["full"] for e in Events(net.state("trainer")).read("collected")] == [1, 1, 1]
