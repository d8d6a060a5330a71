"""Pruned manifests, reading back, and models that lack a part."""

import json

import numpy as np
import pytest

from grail.checkpoint import publish, readback
from grail.checkpoint.readback import ReadBack
from grail.cli.checkpoint import print_hash
from grail.network.local.store import FolderBucket
from grail.ops.checkpoints import fetch_window, list_published, rollback
from grail.protocol.errors import ConfigError, MalformedError
from tests.support.weights import Run, flip_a_bit, write_step, write_tensors


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def listed(run):
    return [row["step"] for row in list_published(run.feed().own())]


def test_old_manifests_are_pruned_and_every_command_passes_over_them(run):
    longer_chain = [f"checkpoints/{9000 + n:010}-{'0' * 16}/manifest.json" for n in range(6)]
    for key in longer_chain:
        run.store.write(key, b"{}")
    hashes = [run.publish(step, keep=2, manifests=6).weights_hash for step in range(14)]
    assert listed(run) == [0, 8, 9, 10, 11, 12, 13]
    assert sum(key.endswith("manifest.json") for key in run.store.keys("checkpoints/")) == 7 + 6

    feed = run.feed("newcomer")
    for window, step in ((None, 13), (345, 10), (30, 0)):
        assert fetch_window(feed, feed.own(), window).manifest.weights_hash == hashes[step]
    for window in (60, 240, 270):  # never an older one in its place
        with pytest.raises(ConfigError, match=f"window {window} is no longer"):
            rollback(run.subnet, feed, window)
    assert rollback(run.subnet, feed, 30).weights_hash == hashes[0]


def test_pruning_leaves_an_unbroken_chain_to_the_anchor_as_released_nodes_need(run):
    for step in range(14):
        run.publish(step, keep=2, manifests=1)
    assert listed(run) == [0, 10, 11, 12, 13]


def test_list_and_rollback_work_when_the_newest_manifest_is_lost(run):
    hashes = [run.publish(step).weights_hash for step in range(3)]
    run.path(90, "manifest.json").unlink()
    assert listed(run) == [0, 1]
    rollback(run.subnet, run.feed(), 60)
    assert run.newest("newcomer").manifest.weights_hash == hashes[1]


def test_a_delta_that_does_not_give_the_weights_is_never_announced(run, monkeypatch):
    run.publish(0)
    other, diff = write_step(run.folder / "other", 2), publish.diff
    monkeypatch.setattr(publish, "diff", lambda base, _, target: diff(base, other, target))
    manifest = run.publish(1)
    assert (manifest.is_anchor, manifest.delta) == (True, None)


def test_reading_back_is_bounded_and_reaches_every_byte_in_turn(run, monkeypatch):
    size, lengths, read_range = run.publish(0).size, [], FolderBucket.read_range
    monkeypatch.setattr(readback, "_LEAST_BYTES", 0)
    monkeypatch.setattr(
        FolderBucket, "read_range", lambda *a: lengths.append(a[3]) or read_range(*a)
    )
    check, lineage = ReadBack().check, run.feed().own()
    for _ in range(7):
        lengths.clear()
        check(lineage)
        assert sum(lengths) <= size / 4 + 4
    flip_a_bit(run.path(30, "model.safetensors"))
    with pytest.raises(MalformedError, match=r"model\.safetensors does not have"):
        [check(lineage) for _ in range(5)]


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("missing", range(3))
def test_hash_refuses_a_model_that_lacks_a_shard(tmp_path, capsys, missing, has_index):
    name = "part-{}.safetensors" if has_index else "model-0000{}-of-00003.safetensors"
    shards = {f"w{n}": name.format(n + 1) for n in range(3)}
    for tensor, shard in shards.items():
        write_tensors(tmp_path / shard, {tensor: ("U8", np.ones(4, np.uint8))})
    if has_index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    print_hash(tmp_path)
    assert len(capsys.readouterr().out) == 33
    (tmp_path / shards[f"w{missing}"]).unlink()
    with pytest.raises(MalformedError, match=r"lacks .*: copy the whole model"):
        print_hash(tmp_path)
