"""Delivery, the trainer's copy, shares, and a change of revision."""

import json
import shutil
import threading
from dataclasses import replace

import pytest

from grail.network.local.store import FolderBucket
from grail.network.signed import Envelope
from grail.protocol.constants import LOCAL
from grail.protocol.errors import OutageError
from grail.protocol.revision.two import Revision2
from grail.protocol.verdict import Outcome
from grail.submissions.copy import Copy
from grail.submissions.reader import Submission
from grail.validator.history import History
from tests.support.net import Net


@pytest.fixture
def net(tmp_path, tiny, provers):
    return Net(tmp_path, tiny, provers, revision=2, group_size=4, demand=10_000)


@pytest.fixture
def only_group_0_is_sampled(monkeypatch):
    monkeypatch.setattr(Revision2, "audit_sample", lambda *_: {0: [0]})


def submit(net, name="miner"):
    """Each group in a part of its own. Return the folder, and each group's work."""
    miner, context, groups = net.honest_work(name)
    writer = miner.writer(context)
    writer._part_bytes = 1
    for group in groups:
        writer.add(group)
    miner.seal(context, writer)
    [folder] = net.folder.glob(f"store/*/submissions/{net.address(name)}/*")
    return folder, [context.revision.group_work(group, context.policy) for group in groups]


def copy(net, name="miner"):
    hotkey, store = net.address(name), net.owner.store
    record, context = net.owner.sealed_miners(30)[hotkey], net.miner(name).prepare(30)
    Copy(Submission.open(store, hotkey, record, context), store).read()


def test_an_honest_miner_is_credited_with_its_work_at_the_fixed_price(net):
    validator, (_, work) = net.validator(), submit(net)
    report = net.report(validator)
    audit = net.audit_of(report, "miner")
    assert {(v.outcome, v.reward) for v in audit.verdicts} == {(Outcome.ACCEPTED, None)}
    assert audit.credit == audit.work == report.supply == sum(work) > 16
    assert audit.share == report.weights[audit.hotkey] == pytest.approx(0.1 * sum(work) / 10_000)
    assert (report.format, report.market.demand) == (2, 10_000)
    assert net.ledger.head() < 70


@pytest.mark.usefixtures("only_group_0_is_sampled")
class TestAGroupThatWasNotSampled:
    @pytest.mark.parametrize("content", [None, b"", bytes(999)], ids=["gone", "short", "other"])
    def test_ends_the_run_if_it_is_not_delivered(self, net, content):
        folder, work = submit(net)
        part = folder / "part-0002.bin"
        part.unlink() if content is None else part.write_bytes(content)
        audit = net.audit_of(net.report(net.validator()), "miner")
        assert audit.credit == audit.work == sum(work[:2]) and not (audit.void or audit.failure)
        assert audit.shortfall.detail.startswith("2 of 4 groups") and net.ledger.head() == 90

    def test_counts_if_it_arrives_by_the_last_block(self, net, monkeypatch):
        (folder, work), advance = submit(net), net.ledger.advance
        hidden = (folder / "part-0002.bin").rename(net.folder / "hidden")

        def arrive(block):
            if block == 90 and hidden.exists():
                hidden.rename(folder / "part-0002.bin")
            advance(block)

        monkeypatch.setattr(net.ledger, "advance", arrive)
        assert net.audit_of(net.report(net.validator()), "miner").credit == sum(work)

    def test_costs_only_its_miner_if_it_hangs(self, net, monkeypatch):
        (slow, slow_work), (late, late_work) = submit(net, "slow"), submit(net, "late")
        hidden = (late / "part-0001.bin").rename(net.folder / "hidden")
        released, read_range, advance = (
            threading.Event(),
            FolderBucket.read_range,
            net.ledger.advance,
        )

        is_hanging = threading.Event()

        def hang(bucket, key, *span):
            if key.endswith(f"{slow.parent.name}/{slow.name}/part-0003.bin"):
                is_hanging.set()
                released.wait(60)
            data = read_range(bucket, key, *span)
            if key.endswith(f"{late.parent.name}/{late.name}/part-0003.bin"):
                is_hanging.wait(60)  # or time could end before the other's first read
                advance(91)
            return data

        def arrive(block):
            if block > 63 and hidden.exists():
                hidden.rename(late / "part-0001.bin")
            advance(block)

        monkeypatch.setattr("grail.validator.deliveries.PATIENCE_SECONDS", 0)
        monkeypatch.setattr("grail.validator.deliveries._POLL_SECONDS", 0.01)
        monkeypatch.setattr(FolderBucket, "read_range", hang)
        monkeypatch.setattr(net.ledger, "advance", arrive)
        report = net.report(net.validator())
        released.set()
        assert net.audit_of(report, "late").credit == sum(late_work)
        audit = net.audit_of(report, "slow")
        assert audit.credit == sum(slow_work[:3]) and "not read in time" in audit.shortfall.detail

    def test_leaves_the_miner_undecided_if_our_own_reads_fail(self, net, monkeypatch):
        submit(net)
        validator, read_range = net.validator(), FolderBucket.read_range

        def fail(*_):
            raise OutageError("no route")

        def break_off(bucket, key, *span):
            if key.endswith("part-0002.bin"):
                monkeypatch.setattr(FolderBucket, "read", fail)
                fail()
            return read_range(bucket, key, *span)

        monkeypatch.setattr(FolderBucket, "read_range", break_off)
        assert [a.credit for a in validator._open_audit(30).run()] == [None]


def test_a_sampled_group_that_is_missing_voids_the_window(net):
    folder, _ = submit(net)
    (folder / "part-0003.bin").unlink()
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert audit.credit == audit.share == 0 and "unreadable" in audit.void.detail


@pytest.mark.parametrize(
    "destroy",
    [shutil.rmtree, lambda folder: [path.write_bytes(bytes(999)) for path in folder.iterdir()]],
    ids=["deleted", "replaced"],
)
def test_two_validators_agree_when_a_miner_destroys_its_data_between_their_reads(net, destroy):
    first, second, (folder, work) = net.validator("a"), net.validator("b"), submit(net)
    copy(net)
    before = net.report(first)
    destroy(folder)
    after = net.report(second)
    assert (after.miners, after.weights) == (before.miners, before.weights)
    assert after.miners[0].credit == sum(work)


@pytest.mark.parametrize("revisions", [(1, 2), (2, 1)])
def test_a_change_of_revision_loses_no_pay_and_is_rebuilt_from_reports(
    tmp_path, tiny, provers, revisions
):
    net = Net(tmp_path, tiny, provers, revision=revisions[0])
    validator, miner = net.validator(), net.miner("miner")
    miner.max_groups = 2
    miner.mine(30)
    net.trainer = net.new_trainer(revision=revisions[1])
    for window in (30, 60, 90):
        net.ledger.advance(window)
        if window > 30:
            miner.mine(window)
        net.ledger.advance(window + 30)
    reports = [net.report(validator, window) for window in (30, 60, 90)]
    assert (reports[0].revision, reports[-1].revision) == revisions
    assert net.ledger.query("SELECT version_key FROM weights") == [(revisions[1],)]

    pay = [0.1 if r.revision == 1 else r.miners[0].share for r in reports]
    assert min(pay) > 0
    assert reports[-1].weights[net.address("miner")] == pytest.approx(sum(pay) / 3)
    assert sum(reports[-1].weights.values()) == pytest.approx(1)
    for report in reports:
        body = json.loads(Envelope.decode(report.sign(net.hotkey("validator")).encode()).body)
        added = {"market", "work", "share", "shortfall"} & {*body, *body["miners"][0]}
        assert (body["format"], bool(added)) == (report.revision, report.revision == 2)

    rebuilt = replace(validator, history=History(tmp_path / "new.sqlite", LOCAL))
    assert rebuilt.next_window() == 120
    weights = rebuilt.history.weights(90, net.address("trainer"), [net.address("miner")])
    assert weights == reports[-1].weights
