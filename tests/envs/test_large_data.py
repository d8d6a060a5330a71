"""Rows that are published apart from the checkpoints: once, checked, healed and pruned."""

import gc
import tracemalloc
import weakref

import pytest

from grail import window
from grail.cli.settings import Settings
from grail.envs import mix
from grail.envs.data.rows import RowsInUse, open_rows
from grail.envs.mix import read_mix
from grail.protocol.errors import ConfigError, MalformedError, MissingObjectError, OutageError
from grail.protocol.verdict import Outcome
from grail.window import open_task
from tests.support.envs import write_lines
from tests.support.net import Net
from tests.support.weights import flip_a_bit, zero_a_block


def write_rows(path, word="Row", count=40):
    return str(write_lines(path, [{"prompt": f"{word} {n}", "answer": n} for n in range(count)]))


@pytest.fixture
def net(tmp_path, tiny, provers, monkeypatch):
    monkeypatch.setattr(mix, "MAX_INLINE_BYTES", 100)
    monkeypatch.setattr(window, "_ROWS", RowsInUse())
    data = write_rows(tmp_path / "rows.jsonl")
    return Net(tmp_path, tiny, provers, env_id="custom", env_data=data, gen_max_tokens=4)


def stored(net):
    return sorted(net.folder.glob("store/*/data/*"))


def newest(net):
    feed = net.feed(net.owner)
    return feed.fetch(feed.own())


def prompts(task):
    return [row.prompt for row in task.envs["custom"].data.train]


def test_every_role_works_on_rows_that_are_published_once(net):
    [data], first = stored(net), newest(net)
    inode = data.stat().st_ino
    validator = net.validator()
    net.miner("miner").mine(30)
    net.train(30)
    net.new_trainer(gen_temperature=0.9)
    audit = net.audit_of(net.report(validator), "miner")
    assert audit.credit == 32 and audit.count(Outcome.ACCEPTED) == len(audit.verdicts)
    assert newest(net).link != first.link and (stored(net), data.stat().st_ino) == ([data], inode)
    assert first.manifest.format == 2 and not list(net.folder.glob("store/*/checkpoints/*/data*"))


def test_rows_that_fit_stay_in_a_checkpoint_of_the_first_format(tmp_path, tiny):
    net = Net(tmp_path, tiny, None, env_id="custom", env_data=write_rows(tmp_path / "rows.jsonl"))
    checkpoint = newest(net)
    assert checkpoint.manifest.format == 1 and b"data_bytes" not in checkpoint.signed_manifest
    assert not stored(net) and len(list(checkpoint.folder.glob("data-*"))) == 1


@pytest.mark.parametrize(
    ("damage", "error"),
    [(lambda path: path.unlink(), MissingObjectError), (flip_a_bit, MalformedError)],
)
def test_rows_that_the_bucket_loses_are_uploaded_again(net, damage, error):
    [data], before = stored(net), newest(net)
    damage(data)
    with pytest.raises(error):
        open_task(before)
    net.trainer.publish()
    net.trainer.publisher.wait()
    assert "Row 1" in prompts(open_task(before)) and newest(net).link == before.link


def test_a_damaged_cache_judges_nobody_and_is_fetched_again(net):
    task = open_task(checkpoint := newest(net))
    right = prompts(task)
    [cached] = net.folder.glob("cache/data/data-*")
    zero_a_block(cached)
    with pytest.raises(OutageError, match="damaged"):
        prompts(task)
    assert prompts(open_task(checkpoint)) == right

    validator = net.validator()
    net.miner("miner").mine(30)
    cached.write_bytes(cached.read_bytes().replace(b"Row", b"Cow"))
    assert net.audit_of(net.report(validator), "miner").credit == 32


def test_a_restart_without_the_source_keeps_the_rows_or_asks_for_them(net, tiny):
    [data], before = stored(net), newest(net)
    net.settings = Settings(train_model_id=str(tiny))
    net.new_trainer()
    data.unlink()
    net.new_trainer()  # from its cache
    assert stored(net) == [data] and newest(net).link == before.link
    for copy in (data, *net.folder.glob("cache/data/data-*")):
        copy.unlink()
    with pytest.raises(ConfigError, match="GRAIL_ENV_DATA"):
        net.new_trainer()


def test_rows_go_with_the_last_checkpoint_that_needs_them(net, monkeypatch):
    monkeypatch.setattr("grail.checkpoint.publish.ANCHOR_INTERVAL", 1)
    [first] = stored(net)
    open_task(newest(net))
    counts = []
    for number, word in enumerate(["Old", "New", "New", "New", "New"], start=1):
        net.ledger.advance(net.ledger.head() + 30)
        data = write_rows(net.folder / "rows.jsonl", word)
        net.new_trainer(env_data=data, gen_temperature=number / 10, trainer_keep_checkpoints=4)
        counts.append(len(stored(net)))
    assert counts == [2, 3, 3, 3, 2] and first in stored(net)  # the first checkpoint stays
    assert "New 2" in prompts(open_task(newest(net)))
    assert len(list(net.folder.glob("cache/data/data-*"))) == 1


def test_memory_holds_neither_the_rows_nor_earlier_data_sets(tmp_path, monkeypatch):
    monkeypatch.setattr("grail.envs.data.tables._BLOCK_BYTES", 1 << 16)
    data = write_rows(tmp_path / "rows.jsonl", "x" * 20_000, count=500)
    read_mix("custom", write_rows(tmp_path / "small.jsonl")).save(tmp_path / "small")  # imports
    tracemalloc.start()
    try:
        (large := read_mix("custom", data)).save(tmp_path / "large")
        [digest] = large.datasets
        assert len(open_rows(digest, tmp_path / "large").train) > 400
        assert tracemalloc.get_traced_memory()[1] < 4e6  # of 10 MB
    finally:
        tracemalloc.stop()

    in_use = RowsInUse()
    rows = weakref.ref(in_use.open([digest], lambda: tmp_path / "large")[digest].train)
    assert in_use.open([digest], None)[digest].train is rows()
    in_use.open([], None)
    gc.collect()
    assert rows() is None
