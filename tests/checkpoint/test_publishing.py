import json
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from grail.checkpoint import publish
from grail.checkpoint.feed import NoCheckpointError
from grail.checkpoint.manifest import CheckpointManifest, FileEntry
from grail.checkpoint.weights import Weights
from grail.network.local.store import FolderBucket
from grail.protocol.errors import (
    MalformedError,
    MissingObjectError,
    OutageError,
    UnknownRevisionError,
)
from tests.support.weights import Run, flip_a_bit, write_step


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.fixture
def downloads(monkeypatch):
    """(window, file) of everything that is downloaded."""
    seen, download = [], FolderBucket.download

    def noting(bucket, key, *arguments):
        seen.append((int(key.split("/")[1][:10]), key.split("/")[2]))
        download(bucket, key, *arguments)

    monkeypatch.setattr(FolderBucket, "download", noting)
    return seen


def is_whole(checkpoint):
    return FileEntry.of_folder(checkpoint.folder) == checkpoint.manifest.files


def test_a_window_uses_what_was_announced_ten_blocks_before_it(run):
    manifests = [run.publish(step, block) for step, block in enumerate([1, 49, 50])]
    run.ledger.advance(200)
    assert [manifest.window for manifest in manifests] == [30, 60, 90]
    assert [run.feed().for_window(w).manifest.step for w in (30, 60, 90, 120)] == [0, 1, 2, 2]
    assert manifests[2].parent == run.feed().for_window(60).link
    with pytest.raises(NoCheckpointError):
        run.feed().for_window(0)


def test_a_late_joiner_reaches_the_same_weights_as_a_node_that_never_left(run, downloads):
    steady = run.feed("steady")
    for step in range(26):
        manifest = run.publish(step, keep=4)
        assert manifest.is_anchor == (step % 10 == 0)
        held = steady.fetch(steady.own())
    assert [name for _, name in downloads] == ["config.json", "model.safetensors"] + [
        "delta.bin"
    ] * 25
    assert len(list(run.folder.glob("steady/checkpoints/*/config.json"))) == 4

    downloads.clear()
    joined = run.newest("late")
    assert {window for window, name in downloads if name != "delta.bin"} == {630}
    assert [window for window, name in downloads if name == "delta.bin"] == list(
        range(660, 810, 30)
    )
    hashes = {Weights.open(f).hash() for f in (joined.folder, held.folder, run.folder / "step-25")}
    assert hashes == {manifest.weights_hash}


def test_retention_keeps_every_recent_window_fetchable_from_nothing(run):
    for step in range(24):
        run.publish(step, keep=4)
        for back in {0, min(step, 3), step}:
            feed = run.feed(f"fresh-{step}-{back}")
            assert is_whole(feed.fetch(feed.own().back_to(list(feed.own())[back].link)))
    kept = [key for key in run.store.keys("checkpoints/") if not key.endswith("json")]
    assert sorted({int(key.split("/")[1][:10]) for key in kept}) == [30, 630, 660, 690, 720]
    with pytest.raises(MissingObjectError):
        run.feed("too-late").for_window(600)


def test_a_delta_that_would_not_pay_and_a_new_run_are_published_in_full(run):
    run.publish(0)
    unrelated = run.publish(1, folder=write_step(run.folder / "step-1", 10**5))
    shutil.copytree(run.folder / "step-1", run.folder / "step-2")
    new_run = run.publish(2, folder=run.folder / "step-2", run_id="1" * 16)
    assert [(m.is_anchor, m.delta) for m in (unrelated, new_run)] == [(True, None)] * 2
    assert is_whole(run.newest())


@pytest.mark.parametrize("fault", ["held", "delta", "missing delta"])
def test_any_mismatch_falls_back_to_the_anchor(run, downloads, fault):
    for step in range(10):
        run.publish(step)
    held = run.newest().folder / "model.safetensors"
    run.publish(10)
    if fault == "missing delta":
        run.path(330, "delta.bin").unlink()
    else:
        flip_a_bit(held if fault == "held" else run.path(330, "delta.bin"))
    downloads.clear()
    assert is_whole(run.newest())
    assert downloads == [(330, "delta.bin"), (330, "config.json"), (330, "model.safetensors")]


def test_a_bad_anchor_falls_back_to_the_one_before(run):
    for step in range(12):
        run.publish(step)
    flip_a_bit(run.path(330, "model.safetensors"))
    assert is_whole(run.newest())


def test_a_cached_folder_that_has_rotted_is_fetched_again(run):
    run.publish(0)
    flip_a_bit(run.newest().folder / "model.safetensors")
    assert is_whole(run.newest())


@pytest.mark.parametrize(
    ("window", "name"),
    [(30, "model.safetensors"), (30, "config.json"), (60, "delta.bin"), (60, "manifest.json")],
)
def test_an_overwritten_object_is_refused_and_nothing_is_cached(run, window, name):
    run.publish(0)
    run.publish(1)
    path = run.path(window, name)
    original = path.read_bytes()
    path.write_bytes(original.replace(b'"step":1', b'"step":2'))
    if name != "manifest.json":
        flip_a_bit(path)
    with pytest.raises(MalformedError, match="hash"):
        run.newest()
    assert not list(run.folder.glob("cache/checkpoints/*/*"))
    path.write_bytes(original)
    assert is_whole(run.newest())


def test_a_trainer_cannot_make_the_delta_and_the_anchor_differ(run, monkeypatch):
    for step in range(10):
        run.publish(step)
    run.newest("follower")
    other, diff = write_step(run.folder / "other", 77), publish.diff
    monkeypatch.setattr(publish, "diff", lambda base, _, target: diff(base, other, target))
    monkeypatch.setattr(publish, "damaged_files", lambda *_: [])  # a forger skips its own check
    manifest = run.publish(10)
    assert manifest.delta
    for node in ("follower", "newcomer"):
        assert Weights.open(run.newest(node).folder).hash() == manifest.weights_hash


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        *(
            (
                lambda b, n=name: b["files"].update({n: b["files"]["config.json"]}),
                MalformedError,
                "files",
            )
            for name in ("../config.json", "modeling.py", "pytorch_model.bin")
        ),
        (lambda body: body.update(depth=3), MalformedError, "anchor"),
        (lambda body: body.update(policy={"revision": 3}), UnknownRevisionError, "upgrade"),
    ],
)
def test_a_manifest_that_we_must_not_follow(run, edit, error, message):
    body = run.publish(0).model_dump()
    edit(body)
    with pytest.raises(error, match=message):
        CheckpointManifest.parse(json.dumps(body).encode())


def test_nodes_share_one_download_and_evict_nothing_that_another_holds(run, downloads):
    run.publish(0)
    feeds = [run.feed() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        [folder] = {c.folder for c in threads.map(lambda feed: feed.fetch(feed.own()), feeds)}
    assert len(downloads) == 2
    for step in range(1, 10):
        run.publish(step)
        feeds[0].fetch(feeds[0].own())
    assert folder.is_dir()
    assert len(list(folder.parent.glob("*/config.json"))) == 5


def test_a_full_disk_is_an_outage_that_passes(run):
    run.publish(0)
    run.newest()
    run.publish(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # writes past this fail
    try:
        for node in ("cache", "newcomer"):
            with pytest.raises(OutageError):
                run.newest(node)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(run.folder.glob("*/checkpoints/*/model.safetensors"))) == 1
    assert is_whole(run.newest()) and is_whole(run.newest("newcomer"))


@pytest.mark.parametrize("stage", ["publishing", "patching", "joining"])
@pytest.mark.slow
def test_a_kill_at_any_point_leaves_nothing_partial_and_all_recover(tmp_path, stage):
    command = [sys.executable, "-m", "tests.checkpoint.kill_everywhere", stage, tmp_path]
    kills = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=300)
    assert int(kills) >= 15


def test_a_short_disk_evicts_what_nobody_holds(tmp_path, monkeypatch):
    run = Run(tmp_path)
    for step in range(4):
        run.publish(step)
        if step == 3:
            monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
        feed = run.feed()
        feed.fetch(feed.own())
        feed._cache.close()
    assert len(list(tmp_path.glob("cache/checkpoints/" + "?" * 64))) == 1
