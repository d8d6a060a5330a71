"""`-o` replaces only an earlier output of its own kind."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grail.protocol.errors import ConfigError
from tests.support.commands import in_process
from tests.support.records import VECTORS

BASE, RESULT = (VECTORS / "v5" / f"delta_{name}.safetensors" for name in ("base", "result"))
COMMANDS = [
    ["export", "--local-dir", "run"],
    ["report", "run"],
    ["checkpoint", "diff", BASE, RESULT],
    ["checkpoint", "apply", BASE, "delta"],
    ["checkpoint", "export", "--local-dir", "run"],
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copytree(Path(__file__).parents[1] / "samples" / "first", "run")
    in_process(monkeypatch, "checkpoint", "diff", BASE, RESULT, "-o", "delta")


def snapshot():
    return {path: (s := path.lstat()).st_ino + s.st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: str(command[:2]))
def test_nothing_else_is_replaced(command, monkeypatch):
    Path("index.html").write_text("<!doctype html><title>mine</title>")
    pq.write_table(pa.table({"prompt": ["mine"]}), "rows.parquet")
    Path("link").symlink_to("delta")
    Path("dangling").symlink_to("absent")
    Path("alias").symlink_to("run/store")
    os.mkfifo("pipe")
    [delta], [weights] = (Path().glob(f"run/store/*/*/*/{n}") for n in ("delta.bin", "model.s*"))
    own = ["run/chain.sqlite", "run/chain.sqlite-wal", "run/validator/history.sqlite", "alias/new"]
    refused = {
        "exists, and is not": ["index.html", "rows.parquet"],
        "is a link": ["link", "dangling"],
        "is a device, pipe or socket": ["pipe"],
        "is a folder": ["run", "."],
        "among the files of the run": [*own, delta, weights],
    }
    before = snapshot()
    for message, outputs in refused.items():
        for output in outputs:
            with pytest.raises(ConfigError, match=message):
                in_process(monkeypatch, *command, "-o", output)
    assert snapshot() == before


@pytest.mark.parametrize("command", [COMMANDS[0], *COMMANDS[2:4]], ids=["export", "diff", "apply"])
def test_an_empty_file_and_an_earlier_output_are(command, monkeypatch):
    (output := Path("run/out")).touch()
    for _ in range(2):
        inode = output.stat().st_ino
        in_process(monkeypatch, *command, "-o", output)
        assert output.stat().st_size and output.stat().st_ino != inode
