import asyncio
from threading import Event
from unittest.mock import Mock

import pytest

from grail.envs.task import Task
from grail.generate.engine import EngineError
from grail.localnet.cheats.tokens import BestOfN
from grail.miner.miner import Miner
from grail.proof.worker import WorkerError
from grail.protocol.commitment import SealKind
from grail.protocol.errors import OutageError, SetUpError
from grail.submissions.writer import SubmissionWriter


def test_a_window_mined_early_is_not_sealed_over_the_last_one(net):
    miner = net.miner("miner")
    miner.mine(30)
    miner.mine(60)
    for window in (30, 60):
        assert list(net.owner.sealed_miners(window)) == [net.address("miner")]


def test_parts_upload_as_they_fill(net):
    miner, context, groups = net.honest_work("miner")
    store = miner.subnet.store
    writer = SubmissionWriter(
        store, miner.subnet.hotkey, context, miner.engine.noise, part_bytes=1000
    )
    for count, group in enumerate(groups, start=1):
        writer.add(group)
        assert len(store.keys("submissions/")) == count
    miner.seal(context, writer)
    assert net.audit_of(net.report(net.validator()), "miner").credit == 32


def test_an_engine_outage_loses_no_finished_group(net):
    generated = asyncio.Event()

    class Unlucky(Miner):
        async def play(self, context, request, seed):
            if request.number:
                await generated.wait()
                raise OutageError("the engine is gone")
            return await super().play(context, request, seed)

        async def finish(self, context, request, playing):
            await asyncio.gather(*playing)
            generated.set()
            return await super().finish(context, request, playing)

    net.miner("miner", Unlucky).mine(30)
    assert net.audit_of(net.report(net.validator()), "miner").credit == 16


def test_a_window_without_a_checkpoint_is_skipped(net, caplog):
    miner = net.miner("miner")
    miner.mine(0)
    assert "no checkpoint" in caplog.text
    assert miner.subnet.own_seal(SealKind.SUBMISSION) is None


def test_a_miner_hears_of_bad_rollouts_from_its_own_log_and_keeps_them(net, caplog):
    net.miner("honest").mine(30)
    assert "would reject" not in caplog.text
    miner = net.miner("misseeded", BestOfN)
    miner.mine(30)
    assert "validators would reject" in caplog.text
    assert miner.events.read("mined")[0]["groups"] == 2


def test_a_failed_upload_is_made_up_for(net, monkeypatch):
    miner, context, groups = net.honest_work("miner")
    store = miner.subnet.store
    writer = SubmissionWriter(
        store, miner.subnet.hotkey, context, miner.engine.noise, part_bytes=1000
    )
    with monkeypatch.context() as patch:
        patch.setattr(store, "write", Mock(side_effect=OutageError("500")))
        writer.add(groups[0])
    writer.add(groups[1])
    miner.seal(context, writer)
    assert net.audit_of(net.report(net.validator()), "miner").credit == 32


def test_a_miner_that_must_exit_seals_what_it_has_first(net):
    class Doomed(Miner):
        def groups(self, context):
            yield min(super().groups(context), key=lambda group: group.number)
            raise WorkerError("failed twice")

    with pytest.raises(WorkerError):
        net.miner("miner", Doomed).mine(30)
    assert net.audit_of(net.report(net.validator()), "miner").credit == 16


def test_a_failed_grader_leaves_no_gap(net, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Task, "grade", Mock(side_effect=OutageError("the sandbox is gone")))
        net.miner("miner").mine(30)
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert audit.claimed == 32 and not audit.failure


def test_the_next_checkpoint_is_staged_and_the_seal_overlaps_the_next_window(net):
    staged, may_seal = Event(), Event()

    class Observed(Miner):
        def groups(self, context):
            yield from super().groups(context)
            net.ledger.advance(50)
            assert staged.wait(60)

        def seal(self, context, writer):
            assert may_seal.wait(60)
            super().seal(context, writer)

    miner = net.miner("miner", Observed)
    fetch = miner.feed.for_window
    miner.feed.for_window = lambda window: (fetch(window), window == 60 and staged.set())[0]
    miner.mine(30, overlap=True)
    assert miner.subnet.own_seal(SealKind.SUBMISSION) is None
    may_seal.set()
    miner.await_seal()
    assert miner.subnet.own_seal(SealKind.SUBMISSION).groups == 2


@pytest.mark.parametrize(("block", "sealed"), [(40, False), (50, True)])
def test_sigterm_late_in_a_window_seals_what_is_finished(net, block, sealed):
    class Stopped(Miner):
        def groups(self, context):
            yield from super().groups(context)
            net.ledger.advance(block)
            raise SystemExit(143)

    with pytest.raises(SystemExit):
        net.miner("miner", Stopped).mine(30, overlap=True)
    assert bool(net.owner.sealed_miners(30)) == sealed


def test_an_engine_that_stops_loading_is_retried_and_then_ends_the_miner(net):
    miner = net.miner("miner")
    miner.mine(30)
    miner.engine.load = Mock(side_effect=[EngineError("did not start"), None])
    miner.mine(60)
    assert miner.subnet.own_seal(SealKind.SUBMISSION).window == 60
    miner.engine.load = Mock(side_effect=EngineError("did not start"))
    miner.mine(90)
    miner.mine(120)
    with pytest.raises(SetUpError, match="lost 3 windows"):
        miner.mine(150)
