from dataclasses import replace

import pytest
import torch

from grail.envs.last_word import LastWord
from grail.localnet.cheats import MINERS
from grail.protocol.constants import LOCAL
from grail.protocol.errors import ConfigError, MissingObjectError, OutageError
from grail.protocol.revision.one import Revision1
from grail.protocol.verdict import Outcome
from grail.telemetry.events import Events
from grail.validator.audit import Audit
from grail.validator.config import ValidatorConfig
from grail.validator.sample import Sample
from grail.validator.validator import open_validator
from grail.validator.workers import WorkerModel
from grail.window import WindowContext
from tests.support.models import CPU_BF16
from tests.support.net import with_episode


def part_key(miner):
    return next(key for key in miner.subnet.store.keys("submissions/") if key.endswith(".bin"))


def test_the_honest_are_paid_the_cheat_is_not_and_the_rest_is_burned(net):
    validator = net.validator()
    net.miner("honest").mine(30)
    net.miner("cheat", MINERS["best-of-n"]).mine(30)
    report = net.report(validator)

    assert net.audit_of(report, "honest").count(Outcome.ACCEPTED) == 32
    assert net.audit_of(report, "cheat").failure.check == "draw"
    assert report.gated == {net.address("cheat"): 390}
    on_chain = validator.subnet.chain.weights(net.address("validator"))
    assert on_chain == pytest.approx({0: 0.9, net.uids["honest"]: 0.1}, abs=1e-4)


def test_a_rejected_rollout_scales_credit_and_fails_nobody(net):
    miner, context, groups = net.honest_work("miner")
    net.submit(miner, context, [with_episode(groups[0], 3, reward=7), groups[1]])
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert (audit.credit, audit.failure) == (31, None)


@pytest.mark.parametrize(("block", "counted"), [(58, True), (59, False)])
def test_the_seal_must_land_by_the_windows_last_block(net, block, counted):
    miner, context, groups = net.honest_work("miner")
    net.ledger.advance(block)
    net.submit(miner, context, groups)
    assert bool(net.report(net.validator()).miners) == counted


@pytest.mark.parametrize("change", [{"checkpoint": "0" * 64}, {"randomness": bytes(32)}])
def test_work_on_another_checkpoint_or_randomness_earns_nothing(net, monkeypatch, change):
    miner, context, groups = net.honest_work("miner")
    other = replace(context.assignment(net.address("miner"), "sglang"), **change)
    with monkeypatch.context() as patch:
        patch.setattr(WindowContext, "assignment", lambda *_: other)
        net.submit(miner, context, groups)
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert (audit.credit, audit.void.check, audit.failure) == (0, "seal", None)


def test_a_part_changed_after_the_seal_earns_nothing(net):
    miner = net.miner("miner")
    miner.mine(30)
    miner.subnet.store.write(part_key(miner), b"other bytes")
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert (audit.credit, audit.void.check) == (0, "seal")


class TestUnreadableData:
    @pytest.fixture
    def hidden(self, net):
        """A sealed window whose part is gone, and the means to put it back."""
        miner = net.miner("miner")
        miner.mine(30)
        store, key = miner.subnet.store, part_key(miner)
        data = store.read(key, 10**7)
        store.delete(key)
        return lambda: store.write(key, data)

    def test_earns_nothing_after_the_limit(self, net, hidden):
        audit = net.audit_of(net.report(net.validator()), "miner")
        assert (audit.credit, audit.failure, net.ledger.head()) == (0, None, 90)
        assert "unreadable" in audit.void.detail

    def test_is_paid_if_it_comes_back_in_time(self, net, hidden, monkeypatch):
        advance = net.ledger.advance
        monkeypatch.setattr(net.ledger, "advance", lambda b: (advance(b), b == 80 and hidden()))
        assert net.audit_of(net.report(net.validator()), "miner").credit == 32

    def test_earns_nothing_from_a_late_validator_either(self, net, hidden):
        net.ledger.advance(95)
        assert net.audit_of(net.report(net.validator()), "miner").credit == 0
        assert net.ledger.head() < 110

    @pytest.mark.parametrize("comes_back", [False, True])
    def test_is_decided_even_if_time_runs_out(self, net, hidden, monkeypatch, comes_back):
        fetch = Sample.fetch

        def slowly(*arguments):
            if net.ledger.head() >= 95 and comes_back:
                hidden()
            net.ledger.advance(95)
            return fetch(*arguments)

        monkeypatch.setattr(Sample, "fetch", slowly)
        assert net.audit_of(net.report(net.validator()), "miner").credit == 32 * comes_back

    def test_is_undecided_if_our_own_reads_fail(self, net, hidden, monkeypatch):
        run = Audit.run

        def run_in_an_outage(audit):
            (net.folder / "store").rename(net.folder / "away")
            return run(audit)

        monkeypatch.setattr(Audit, "run", run_in_an_outage)
        assert net.audit_of(net.report(net.validator()), "miner").credit is None


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ((LastWord, "grade"), ZeroDivisionError()),
        (("grail.proof.draw.score_calls",), torch.OutOfMemoryError()),
    ],
)
def test_our_own_failure_costs_a_miner_nothing(net, monkeypatch, target, error):
    def fail(*_):
        raise error

    miner, validator = net.miner("miner"), net.validator()
    miner.mine(30)
    paid = net.report(validator).weights
    miner.mine(60)
    monkeypatch.setattr(*target, fail)
    report = net.report(validator, 60)
    assert net.audit_of(report, "miner").count(Outcome.UNDECIDED) == 32
    assert report.weights == paid


def test_a_window_without_a_beacon_is_skipped_and_costs_nobody(net, monkeypatch):
    def down(_):
        raise OutageError("no relay answers")

    miner, validator = net.miner("miner"), net.validator()
    miner.mine(30)
    with monkeypatch.context() as patch, pytest.raises(MissingObjectError):
        patch.setattr(validator.subnet.beacon, "randomness", down)
        net.report(validator)
    miner.mine(90)
    assert net.report(validator, 90).weights[net.address("miner")] == pytest.approx(0.1)


def test_a_restarted_validator_continues_with_its_history(net):
    miner = net.miner("miner")
    miner.mine(30)
    net.report(net.validator())
    restarted = net.validator()
    assert restarted.next_window() == 60
    assert net.report(restarted, 60).weights[net.address("miner")] == pytest.approx(0.1 / 16)


def test_a_uid_that_changes_hands_inherits_nothing(net):
    validator = net.validator()
    net.miner("old").mine(30)
    net.report(validator)
    net.ledger.register(net.uids["old"], net.address("new"))
    assert net.report(validator, 60).weights == {net.address("trainer"): 1}
    assert validator.subnet.chain.weights(net.address("validator")) == {0: 1}


def test_a_report_waits_out_a_store_outage(net, monkeypatch):
    net.miner("miner").mine(30)
    validator = net.validator()
    write, outages = validator.subnet.store.write, iter([True] * 3)

    def flaky(key, data):
        if next(outages, False):
            raise OutageError("500")
        write(key, data)

    monkeypatch.setattr(validator.subnet.store, "write", flaky)
    assert net.audit_of(net.report(validator), "miner").credit == 32


@pytest.mark.parametrize("cause", ["broken", "slow"])
def test_a_poor_window_cannot_hide_behind_the_grader(net, monkeypatch, cause):
    validator = net.validator()
    net.miner("miner").mine(30)
    net.report(validator)
    miner, context, groups = net.honest_work("miner", 60)
    net.submit(miner, context, groups[:1])
    if cause == "broken":
        monkeypatch.setattr(LastWord, "grade", lambda *_: 1 / 0)
    else:
        monkeypatch.setattr("grail.validator.sample.GRADING_SECONDS", -1)
    assert net.audit_of(net.report(validator, 60), "miner").count(Outcome.UNDECIDED) == 16
    assert validator.history.mean_credits(60, Revision1(LOCAL)) == {net.address("miner"): 24}


def test_a_validator_that_cannot_grade_exits(net, monkeypatch):
    def no_sandbox(_):
        raise ConfigError("bwrap is not on PATH")

    monkeypatch.setattr(LastWord, "start", no_sandbox)
    with pytest.raises(ConfigError, match="bwrap"):
        net.validator().validate(30)


@pytest.mark.parametrize(("devices", "models"), [((), 1), (("cpu", "cpu"), 2)])
def test_each_listed_device_gets_a_model(net, devices, models):
    config, state = ValidatorConfig(validator_devices=devices), net.state("validator")
    feed = net.feed(net.owner)
    with open_validator(net.owner, feed, config, CPU_BF16, state, Events(state)) as validator:
        assert [model.dtype for model in validator.models] == [torch.bfloat16] * models
        assert all(isinstance(model, WorkerModel) == (models > 1) for model in validator.models)
