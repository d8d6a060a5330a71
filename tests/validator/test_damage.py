"""A validator's own checkpoint and history, damaged, deleted or on a full disk."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.localnet.cheats import MINERS
from grail.protocol.constants import LOCAL
from grail.protocol.errors import OutageError, SetUpError
from grail.protocol.revision.one import Revision1
from grail.validator.history import History


def zero(path):
    """Zero the second half of a file, in place."""
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size - file.seek(path.stat().st_size // 2)))


@pytest.fixture
def running(net):
    """A validator with a cache of its own, which has audited window 30. Window 60 is sealed."""
    miner, validator = net.miner("miner"), net.validator()
    validator.feed = CheckpointFeed(validator.subnet, CheckpointCache(net.state("own")))
    miner.mine(30)
    validator.validate(30)
    miner.mine(60)
    return validator


@pytest.mark.parametrize("damaged", ["model.safetensors", "tokenizer.json", "memory"])
def test_our_damaged_checkpoint_is_fetched_again_and_fails_nobody(net, running, caplog, damaged):
    if damaged == "memory":
        running.models[0].head.data = running.models[0].head.flip(0)
    else:
        zero(running.feed.for_window(60).folder / damaged)
    report = net.report(running, 60)
    assert (net.audit_of(report, "miner").credit, report.gated) == (32, {})
    assert "is damaged" in caplog.text


def test_a_checkpoint_that_cannot_be_mended_decides_nothing(net, running, monkeypatch):
    fetch = running.feed.for_window

    def damaged(window):
        checkpoint = fetch(window)
        zero(checkpoint.folder / "model.safetensors")
        return checkpoint

    monkeypatch.setattr(running.feed, "for_window", damaged)
    running.models[0].unload()
    report = net.report(running, 60)
    assert (net.audit_of(report, "miner").credit, report.gated) == (None, {})
    assert report.weights[net.address("miner")] == pytest.approx(0.1)
    assert [event["window"] for event in running.events.read("checkpoint_damaged")] == [60, 60]


def change_a_credit(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE results SET credit = 1 WHERE credit")


DAMAGE = {
    "zeroed": zero,
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "text": lambda path: path.write_text("not a database, " * 20),
    "a value": change_a_credit,
}


def test_a_lost_history_is_rebuilt_from_our_reports(net, caplog):
    miner, cheat = net.miner("miner"), net.miner("cheat", MINERS["best-of-n"])
    validator, path = net.validator(), net.state("validator") / "history.sqlite"
    miner.mine(30)
    cheat.mine(30)
    validator.validate(30)
    stale = path.read_bytes()
    validator.validate(60)
    expected = {net.address("miner"): 16, net.address("cheat"): 0}

    for name, damage in (DAMAGE | {"stale": lambda path: path.write_bytes(stale)}).items():
        caplog.clear()
        damage(path)
        restarted = net.validator()
        assert restarted.next_window() == 90
        assert restarted.history.mean_credits(60, Revision1(LOCAL)) == expected
        assert restarted.history.gated(60) == {net.address("cheat"): 390}
        assert "rebuilt from our reports" in caplog.text
        assert ("history.damaged" in caplog.text) == (name not in ("deleted", "stale"))
    assert [e["reports"] for e in validator.events.read("history_rebuilt")] == [2] * 5 + [1]
    assert {file.suffix for file in path.parent.glob("history*")} == {".sqlite", ".damaged"}

    path.unlink()
    [report] = net.folder.glob("store/*/reports/*/*30.json")
    zero(report)
    restarted = net.validator()
    assert net.report(restarted, 90).gated == {net.address("cheat"): 390}
    assert "our report of window 30 is left out" in caplog.text


def test_without_its_history_it_waits_for_its_bucket(net, running):
    (net.state("validator") / "history.sqlite").unlink()
    restarted, store = net.validator(), net.folder / "store"
    store.rename(net.folder / "away")
    store.symlink_to("store")
    with pytest.raises(OutageError, match="no history"):
        restarted.next_window()
    store.unlink()
    (net.folder / "away").rename(store)
    assert net.report(restarted, 60).weights[net.address("miner")] == pytest.approx(0.1)
    assert restarted.events.read("history_rebuilt")


def test_another_subnets_reports_in_our_bucket_are_no_history(net, running, caplog):
    (net.state("validator") / "history.sqlite").unlink()
    net.ledger.query("DELETE FROM commitments WHERE hotkey = ?", (net.address("trainer"),))
    restarted = net.validator()
    restarted.next_window()
    assert restarted.history.last_judged() is None
    assert "another subnet's" in caplog.text and "starting anew" in caplog.text


@pytest.mark.parametrize("fault", ["zeroed", "folder deleted", "disk full"])
def test_a_running_validator_keeps_its_history_whatever_the_disk_does(net, running, caplog, fault):
    state = net.state("validator")
    if fault == "disk full":
        (state / "events.jsonl").unlink()
        for name in ("history.new", "events.jsonl"):
            (state / name).symlink_to("/dev/full")
    elif fault == "zeroed":
        zero(state / "history.sqlite")
    else:
        shutil.rmtree(state)
    running.validate(60)
    assert net.report(running, 90).weights[net.address("miner")] == pytest.approx(
        0.1 * (2 / 3) ** 4
    )
    assert ("No space left" if fault == "disk full" else "again from memory") in caplog.text

    (state / "history.new").unlink(missing_ok=True)
    running.validate(120)
    assert History(state / "history.sqlite", LOCAL).mean_credits(120, Revision1(LOCAL)) == {
        net.address("miner"): 16
    }


def test_a_history_beyond_the_head_is_refused(net):
    validator = net.validator()
    validator.history.set_mark("done", 3000)
    with pytest.raises(SetUpError, match="reaches window 3000"):
        validator.run()
