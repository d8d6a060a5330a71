"""Many miners' episodes in one pass, on one device or on several workers."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from grail.envs.last_word import LastWord
from grail.localnet.cheats import MINERS
from grail.protocol.revision.one import Revision1
from grail.protocol.verdict import Outcome
from grail.validator.config import ValidatorConfig
from grail.validator.validator import open_validator
from grail.validator.workers import WorkerModel
from grail.verifier import Verifier
from tests.support.models import CPU, CPU_BF16
from tests.support.net import Net, set_lateness


@pytest.fixture
def passes(monkeypatch):
    """The claims of each pass in this process. Batches have room for every miner."""
    seen, check = [], Verifier.check
    monkeypatch.setattr("grail.validator.batcher.CPU_BATCH_TOKENS", 10**6)
    monkeypatch.setattr("grail.validator.audit._LINGER_SECONDS", 60)
    monkeypatch.setattr(Verifier, "check", lambda v, c: seen.append(c) or check(v, c))
    return seen


def flat(report):
    """All that a report says of its miners. Another batch may round a float differently."""

    def leaves(value):
        if isinstance(value, dict):
            value = [*value.values()]
        if isinstance(value, list | tuple):
            return [leaf for each in value for leaf in leaves(each)]
        return [value]

    return leaves([miner.model_dump(mode="json") for miner in report.miners])


def credits(net, report, names):
    return [net.audit_of(report, name).credit for name in names]


@pytest.mark.parametrize("settings", [{}, {"proof": "v5"}, {"revision": 2}], ids=str)
def test_miners_share_a_pass_for_each_noise_and_get_the_verdicts_they_would_alone(
    tmp_path, tiny, provers, passes, monkeypatch, settings
):
    net = Net(tmp_path, tiny, provers, **settings)
    other = net.miner("other")
    other.engine.noise = "vllm"
    for miner in (net.miner("honest"), net.miner("cheat", MINERS["cold"]), other):
        miner.mine(30)
    together, alone = net.validator("together"), net.validator("alone")
    noises, score = [], Verifier.score
    monkeypatch.setattr(Verifier, "score", lambda v, c, n: noises.append(n) or score(v, c, n))
    report = net.report(together)
    [claims] = passes
    assert len({claim.assignment.hotkey for claim in claims}) == 3
    assert sorted(noises) == ["sglang", "vllm"]
    if "proof" not in settings:
        assert all(credits(net, report, ["honest", "other"]))
        assert net.audit_of(report, "cheat").count(Outcome.REJECTED)

    monkeypatch.setattr("grail.validator.batcher.CPU_BATCH_TOKENS", 1)
    assert flat(net.report(alone)) == pytest.approx(flat(report), abs=1e-3)
    assert [len(each) for each in passes[1:]] == [1] * len(claims)


def test_a_pass_has_at_most_the_batchs_tokens(net, passes, monkeypatch):
    for name in "ab":
        net.miner(name).mine(30)
    monkeypatch.setattr("grail.validator.batcher.CPU_BATCH_TOKENS", 200)
    assert credits(net, net.report(net.validator()), "ab") == [32, 32]
    tokens = [sum(len(claim.call.completion) for claim in claims) for claims in passes]
    assert max(tokens) <= 200 < sum(tokens) and len(passes) < 32


def test_an_episode_that_breaks_the_pass_costs_no_other_miner(net, passes, monkeypatch):
    for name in "abc":
        net.miner(name).mine(30)
    check, hostile = Verifier.check, net.address("b")

    def fragile(verifier, claims):
        if any(claim.assignment.hotkey == hostile for claim in claims):
            raise torch.OutOfMemoryError
        return check(verifier, claims)

    monkeypatch.setattr(Verifier, "check", fragile)
    report = net.report(net.validator())
    assert (credits(net, report, "abc"), report.gated) == ([32, None, 32], {})


@pytest.fixture
def clock(monkeypatch):
    """Seconds that the test adds to the audit's clock."""
    skipped, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    return skipped


def test_the_devices_time_is_not_the_graders(net, passes, clock, monkeypatch):
    net.miner("miner").mine(30)
    check = Verifier.check
    monkeypatch.setattr(Verifier, "check", lambda *given: clock.append(31) or check(*given))
    assert net.audit_of(net.report(net.validator()), "miner").count(Outcome.ACCEPTED) == 32


@pytest.mark.parametrize(
    ("blocks", "was_late", "expected"),
    [(0, False, (32, 32)), (30, False, (0, None)), (30, True, (32, 32))],
    ids=["in time", "out of time", "late data buys no undecided window"],
)
def test_each_miner_has_its_own_time_with_the_grader_until_the_audit_ends(
    net, passes, clock, monkeypatch, blocks, was_late, expected
):
    for name in "ab":
        net.miner(name).mine(30)
    validator, grade = net.validator(), LastWord.grade
    challenge = validator.subnet.challenge_randomness(30)
    order = Revision1(net.owner.constants).audit_order(challenge, map(net.address, "ab"))

    def slow_once(*given):
        if not clock:
            clock.append(31)
            net.ledger.advance(net.ledger.head() + blocks)
        return grade(*given)

    monkeypatch.setattr(LastWord, "grade", slow_once)
    set_lateness(monkeypatch, was_late)
    slow, other = net.report(validator).miners
    assert (slow.hotkey, slow.count(Outcome.UNDECIDED), slow.credit) == (order[0], 16, 32)
    assert (other.count(Outcome.ACCEPTED), other.credit) == expected


def test_the_next_batch_is_scored_while_the_last_is_graded(net, passes, monkeypatch):
    for name in "ab":
        net.miner(name).mine(30)
    both, check, grade = threading.Event(), Verifier.check, LastWord.grade

    def noting(verifier, claims):
        checked = check(verifier, claims)
        if len({each[0].assignment.hotkey for each in passes}) == 2:
            both.set()
        return checked

    monkeypatch.setattr("grail.validator.batcher._BATCH_MINERS", 1)
    monkeypatch.setattr(Verifier, "check", noting)
    monkeypatch.setattr(LastWord, "grade", lambda *given: both.wait(60) and grade(*given))
    assert [a.count(Outcome.ACCEPTED) for a in net.report(net.validator()).miners] == [32, 32]


@contextmanager
def on_two_workers(net, device=CPU):
    stepped = net.validator("workers")
    config = ValidatorConfig(validator_devices=(device.device,) * 2)
    state = net.state("workers") / "own"
    state.mkdir()
    with open_validator(
        stepped.subnet, stepped.feed, config, device, state, stepped.events
    ) as opened:
        yield opened


@pytest.mark.slow
def test_workers_verify_at_once_and_their_deaths_cost_nobody(net, monkeypatch, caplog):
    miners = [net.miner("honest"), net.miner("cheat", MINERS["cold"])]
    for miner in miners:
        miner.mine(30)
    monkeypatch.setattr("grail.validator.batcher._BATCH_MINERS", 1)
    monkeypatch.setattr("grail.validator.batcher.CPU_BATCH_TOKENS", 10**6)
    alone, check, killed = net.validator("alone"), WorkerModel.check, []
    together = threading.Barrier(2, timeout=120)

    def kill_once(model):
        if not killed:
            killed.append(model.worker.pid)
            os.kill(model.worker.pid, signal.SIGKILL)

    def dies_before(model, *given):
        if together.wait():
            kill_once(model)
        return check(model, *given)

    def dies_after(model, *given):
        checked = check(model, *given)
        if together.wait():
            kill_once(model)
        return checked

    with on_two_workers(net) as validator:
        monkeypatch.setattr(WorkerModel, "check", dies_before)
        expected = net.report(alone)
        assert flat(net.report(validator)) == pytest.approx(flat(expected), abs=1e-3)
        assert killed and list(expected.gated) == [net.address("cheat")]
        assert "cannot be checked" not in caplog.text

        # Nothing shows any more that this one's weights were sound, so the audit is repeated.
        killed.clear()
        monkeypatch.setattr(WorkerModel, "check", dies_after)
        net.ledger.query("UPDATE chain SET head = 55")
        for miner in miners:
            miner.mine(60)
        assert flat(net.report(validator, 60)) == pytest.approx(
            flat(net.report(alone, 60)), abs=1e-3
        )
        assert "cannot be checked" in caplog.text
        pids = [model.worker.pid for model in validator.models]
    assert len({os.getpid(), *pids}) == 3 and not any(map(psutil.pid_exists, pids))


@pytest.mark.gpu
def test_workers_on_a_gpu_pay_the_honest_and_fail_the_cheat(net):
    for miner in (net.miner("honest"), net.miner("cheat", MINERS["cold"])):
        miner.mine(30)
    with on_two_workers(net, CPU_BF16.on("cuda")) as validator:
        report = net.report(validator)
    assert net.audit_of(report, "honest").credit and list(report.gated) == [net.address("cheat")]


def test_a_worker_that_stays_dead_fails_nobody_and_the_audit_ends_on_time(net, monkeypatch):
    net.miner("cheat", MINERS["cold"]).mine(30)
    check, tries = WorkerModel.check, []

    def dead(model, *given):
        model.worker.close()
        tries.append(net.ledger.advance(net.ledger.head() + 10))
        return check(model, *given)

    monkeypatch.setattr(WorkerModel, "check", dead)
    with on_two_workers(net) as validator:
        report = net.report(validator)
    assert (net.audit_of(report, "cheat").credit, report.gated, len(tries)) == (None, {}, 3)
