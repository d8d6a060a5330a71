"""Proof v5 on a subnet, where equal episodes count once."""

import os
from dataclasses import replace

import pytest

from grail.envs.base import Problem
from grail.envs.open_ended import OpenEnded
from grail.localnet.cheats import MINERS
from grail.protocol.verdict import Outcome
from grail.validator.copies import Fingerprint, find_copies, fingerprints
from tests.support.net import Net, with_episode

SETTINGS = {
    "proof": "v4",
    "env_id": "open_ended",
    "gen_max_tokens": 32,
    "gen_temperature": 0.3,
    "gen_top_k": 20,
    "gen_top_p": 0.9,
    "gen_repetition_penalty": 1.2,
}


@pytest.fixture
def net(tmp_path, tiny, provers):
    return Net(tmp_path, tiny, provers, **SETTINGS)


def checks(audit):
    return {breach.check for breach in audit.breaches()}


def test_v5_pays_honest_work_trains_on_it_and_has_its_known_holes(net):
    for name in ("zero-sketch", "best-of-n", "fake-logprobs", "replay"):
        net.miner(name, MINERS[name]).mine(30)
    net.miner("honest").mine(30)
    net.train(30)
    report = net.report(net.validator())
    for name in ("honest", "zero-sketch", "best-of-n"):
        audit = net.audit_of(report, name)
        assert audit.credit >= 24 and audit.failure is None
        assert checks(audit) <= {"termination", "distribution", "duplicate"}
    assert net.audit_of(report, "fake-logprobs").credit == 0
    assert net.audit_of(report, "replay").failure.check == "prompt"
    assert net.owner.own_commitment().seal.window == 90


def test_equal_rollouts_count_once(net):
    miner, context, groups = net.honest_work("miner")
    best = max(groups[0].episodes, key=lambda e: e.evidence.logprobs.mean() + e.sampled_tokens)
    net.submit(miner, context, [replace(groups[0], episodes=(best,) * 16)])
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert (audit.credit, checks(audit), audit.failure) == (1, {"duplicate"}, None)


def test_being_copied_changes_nothing_for_the_victim(net, monkeypatch):
    shared = Problem([{"role": "user", "content": "What is a dog?"}], "dog")
    monkeypatch.setattr(OpenEnded, "problem", lambda *_: shared)  # so a copy has the right prompt
    victim, context, groups = net.honest_work("victim")
    copier, copiers_context, _ = net.honest_work("copier")
    net.submit(victim, context, groups)
    net.submit(copier, copiers_context, groups)
    for part in net.folder.glob(f"store/*/submissions/{net.address('victim')}/*/*.bin"):
        os.utime(part, (0, 0))  # a coarse file clock could otherwise make it a tie
    report = net.report(net.validator())
    assert "copy" not in checks(net.audit_of(report, "victim"))
    assert net.audit_of(report, "victim").count(Outcome.ACCEPTED) >= 16
    assert net.audit_of(report, "copier").credit == 0


def test_a_sampled_slot_is_compared_with_the_unsampled_ones_of_its_group(net):
    *_, (group, _) = net.honest_work("miner")
    group = with_episode(group, 9, **vars(group.episodes[2]))
    repeated = [list(find_copies(fingerprints("m", group, [slot], 0))) for slot in (2, 9)]
    assert repeated == [[], [("m", 0, 9)]]


def test_uploads_at_the_same_time_both_count():
    seen = [Fingerprint((name, 0, 0), b"same", at) for name, at in [("c", 2), ("a", 1), ("b", 1)]]
    assert list(find_copies(seen)) == [("c", 0, 0)]
