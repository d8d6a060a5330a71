"""Rows that are always or never solved rest, and come back."""

import shutil
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest

from grail.cli.settings import Settings
from grail.envs.resting import RowDraw, decode_resting, encode_resting
from grail.model.files import resting_file
from grail.ops.checkpoints import export
from grail.ops.verify import _cached_resting
from grail.protocol.errors import ConfigError, MalformedError, OutageError
from grail.protocol.hashing import tagged_int
from grail.protocol.verdict import Outcome
from grail.trainer.resting import RestingRows
from grail.trainer.run import Run
from grail.window import open_task
from tests.support.envs import write_lines
from tests.support.net import Net

SEEDS = [tagged_int("test", n) for n in range(4000)]
# Three rows in ten depend on the completion.
GRADER = """
import zlib

def grade(completion, answer):
    return {"always": 1, "never": 0}.get(answer, zlib.crc32(completion.encode()) % 2)
"""


def test_the_draw_is_the_protocols():
    draw = RowDraw.decode(bytes([0b11110110, 0b01]), 10)
    assert draw.awake.tolist() == [0, 3, 9]
    for seed in SEEDS[:200]:
        is_from_all = tagged_int("all-rows", seed) % 10 == 0
        assert draw.row(seed) == (seed % 10 if is_from_all else [0, 3, 9][seed % 3])
    for same in (b"\0\0", b"\xff\x03"):
        assert [RowDraw.decode(same, 10).row(s) for s in SEEDS[:50]] == [s % 10 for s in SEEDS[:50]]
    for size in (0, 1, 3):
        with pytest.raises(MalformedError):
            RowDraw.decode(bytes(size), 10)


def test_a_tenth_of_the_problems_come_from_all_of_two_million_rows():
    rests = np.random.default_rng(0).random(2_000_001) < 0.7
    data = encode_resting(rests)
    assert len(data) == 250_001 and (decode_resting(data, len(rests)) == rests).all()
    draw = RowDraw.decode(data, len(rests))
    assert fmean(rests[draw.row(seed)] for seed in SEEDS) == pytest.approx(0.07, abs=0.012)


def test_a_row_rests_after_16_like_results_and_wakes_at_a_mixed_group(tiny, tmp_path):
    def task_of(answer):
        rows = ({"prompt": f"What is {n}?", "answer": answer} for n in range(34))
        data = {"env_id": "custom", "env_data": str(write_lines(tmp_path / "data.jsonl", rows))}
        settings = Settings(train_model_id=str(tiny), gen_max_tokens=4, revision=2, **data)
        return Run.of(settings).published_task(tiny)

    def record(row, successes, policy=None):
        prompt, stored = task.prompt(lambda _: row, "train"), SimpleNamespace(successes=successes)
        resting.record(SimpleNamespace(prompt=prompt, stored=stored, policy=policy or task.policy))
        data = resting.files().get(resting_file("custom"), bytes(-(-rows // 8)))
        return np.flatnonzero(decode_resting(data, rows)).tolist()

    task = task_of("1")
    resting, rows = RestingRows(task, None), task.rows("custom")
    assert record(3, [True] * 8) == [] and record(3, [True] * 8) == [3]
    assert record(5, [False] * 16, task_of("2").policy) == [3]  # other data's
    assert record(5, [False] * 16) == [3, 5]
    assert record(3, [True, False]) == [5] == record(3, [True] * 8)
    for row in [*range(rows), *range(3 * rows)]:
        rested = record(row, [False] * 128)
    assert len(rested) == rows - -(-rows // 10)


def test_few_paid_groups_are_flat_once_the_trainer_has_seen_the_data(tiny, tmp_path, provers):
    def newest():
        return (feed := net.feed(net.owner)).fetch(feed.own())

    kinds = ["mixed"] * 3 + ["always", "never"] * 4
    rows = [{"prompt": f"What is {n}?", "answer": kind} for n, kind in enumerate(kinds)]
    (grader := tmp_path / "grader.py").write_text(GRADER)
    data = write_lines(tmp_path / "data.jsonl", rows)
    given = {"env_id": "function", "env_data": str(data), "grader": str(grader)}
    net = Net(tmp_path, tiny, provers, gen_max_tokens=2, **given)
    [env] = net.trainer._run.task(tiny).envs.values()
    answers = Counter(row.answer for row in env.data.train)
    assert answers["mixed"] <= 0.3 * answers.total()

    miner, validator, windows = net.miner("miner"), net.validator(), range(30, 510, 30)
    for window in windows:
        miner.mine(window)
        net.train(window)
    flat = [event["flat_share"] for event in net.trainer.trainer.events.read("market")]
    assert fmean(flat[:3]) > 0.5 and fmean(flat[-6:]) < 0.3
    audit = net.audit_of(net.report(validator, windows[-1]), "miner")
    assert {verdict.outcome for verdict in audit.verdicts} == {Outcome.ACCEPTED}

    # A restart needs nothing but the checkpoint.
    checkpoint, name = newest(), resting_file("function")
    resting = (checkpoint.folder / name).read_bytes()
    shutil.rmtree(tmp_path / "trainer")
    net.new_trainer(burn=0.5)
    assert newest().link != checkpoint.link and (newest().folder / name).read_bytes() == resting

    export(checkpoint := newest(), model := tmp_path / "exported")
    assert _cached_resting(checkpoint.manifest, model, tmp_path / "cache") == {"function": resting}
    with pytest.raises(ConfigError, match="grail checkpoint export"):
        _cached_resting(checkpoint.manifest, model, None)

    (checkpoint.folder / name).write_bytes(bytes(len(resting)))
    with pytest.raises(OutageError, match="is not the checkpoint's"):
        open_task(checkpoint)
    assert not RestingRows(net.trainer._run.published_task(tiny), checkpoint).files()
    assert (newest().folder / name).read_bytes() == resting


def test_rows_rest_even_while_no_group_gives_a_step(tiny, tmp_path, provers):
    rows = ({"prompt": f"What is {n}?", "answer": "7"} for n in range(12))
    data = str(write_lines(tmp_path / "data.jsonl", rows))
    net = Net(tmp_path, tiny, provers, revision=2, env_id="custom", env_data=data, gen_max_tokens=2)
    miner = net.miner("miner")
    for window in (30, 60):
        miner.mine(window)
        net.train(window)
    manifest = next(iter(net.feed(net.owner).own())).manifest
    assert manifest.step == 0 and resting_file("custom") in manifest.files
