"""Saves: which one is resumed, and which are kept."""

import shutil

import pytest

from grail.protocol.errors import ConfigError
from grail.rl.state import DamagedSaveError, Progress, newest_save, save
from tests.support.weights import zero_a_block


def write(root, steps, keep=None):
    def write_tensors(folder):
        folder.mkdir()
        (folder / "tensors").write_bytes(b"x" * 20_000)

    progress = Progress(run_id="run", strategy="ddp", ranks=1, steps=steps, kl_coef=0)
    return save(root, progress, write_tensors, keep)


def names(root):
    return sorted(path.name for path in root.iterdir())


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        lambda save: zero_a_block(save / "tensors"),
        lambda save: (save / "tensors").unlink(),
        lambda save: (save / "progress.json").unlink(),
        lambda save: edit(save / "progress.json", '"steps":3', '"steps":7'),
        lambda save: (save / "checksums.json").write_text(""),
        lambda save: (save / "checksums.json").unlink(),
    ],
)
def test_a_damaged_save_gives_way_to_the_one_before(tmp_path, damage, caplog):
    *_, before, newest = (write(tmp_path, steps) for steps in (1, 2, 3))
    assert names(tmp_path) == [before.name, newest.name]
    damage(newest)
    folder, progress = newest_save(tmp_path)
    assert (folder, progress.steps) == (before, 2) and f"{newest} is damaged" in caplog.text

    after = write(tmp_path, 4, keep=before)
    assert names(tmp_path) == [before.name, after.name]


def test_no_whole_save_is_an_error_whose_advice_works(tmp_path):
    only = write(tmp_path, 1)
    zero_a_block(only / "tensors")
    with pytest.raises(DamagedSaveError, match="move them away"):
        newest_save(tmp_path)
    only.rename(f"{only}.damaged")
    assert newest_save(tmp_path) is None


@pytest.mark.parametrize(
    "name", ["save-00000000.bak", "save-00000009 (copy)", "save-old", "save-9"]
)
def test_an_operators_copy_is_neither_resumed_nor_deleted(tmp_path, name):
    shutil.copytree(write(tmp_path, 1), tmp_path / name)
    for steps in (2, 3, 4):
        write(tmp_path, steps)
        assert newest_save(tmp_path)[1].steps == steps
    assert set(names(tmp_path)) == {name, "save-00000002", "save-00000003"}


def test_a_save_of_the_first_release_opens_and_a_later_format_asks_for_an_upgrade(tmp_path):
    write(tmp_path, 1)
    newest = write(tmp_path, 2)
    (newest / "checksums.json").unlink()
    (newest / "has-checksums").unlink()
    assert newest_save(tmp_path)[0] == newest
    edit(newest / "progress.json", '"format":1', '"format":99')
    with pytest.raises(ConfigError, match="upgrade"):
        newest_save(tmp_path)


def test_a_save_that_fails_leaves_the_last_whole(tmp_path):
    write(tmp_path, 1)
    last = write(tmp_path, 2)
    with pytest.raises(OSError, match="No such file"):
        save(tmp_path, newest_save(tmp_path)[1], lambda folder: None)
    assert names(tmp_path) == [last.name] and newest_save(tmp_path)[1].steps == 2
