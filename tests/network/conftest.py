"""The contract tests know only these fixtures, so that other implementations can join them."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE, connect_local
from grail.network.wallet import write_hotkey
from tests.support.live.s3 import MinioServer
from tests.support.live.world import LiveWorld


@dataclass
class LocalWorld:
    folder: Path
    ledger: Ledger
    rewrites = 100

    def join(self, name, uid=None, permit=False):
        hotkey = write_hotkey(self.folder, "test", name, name.encode().ljust(32))
        if uid is not None:
            self.ledger.register(uid, hotkey.address, stake=7, permit=permit)
            self.make_blocks(1)
        return connect_local(self.folder, hotkey)

    def make_blocks(self, count):
        self.ledger.advance(self.ledger.head() + count)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with closing(MinioServer(tmp_path_factory.mktemp("minio"))) as server:
        yield server


@pytest.fixture
def live(tmp_path, minio, monkeypatch, caplog):
    """A chain, a store and relays on loopback. No secret may reach the log, however verbose."""
    monkeypatch.setenv("BITTENSOR_RUNTIME_CACHE_DIR", str(tmp_path / "sdk"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("NO_PROXY", "*")
    caplog.set_level(logging.DEBUG, "grail")
    with closing(LiveWorld(tmp_path, minio)) as world:
        yield world
    assert not world.leaks(" ".join(record.getMessage() for record in caplog.get_records("call")))


@pytest.fixture(params=["local", "live"])
def world(request, tmp_path):
    if request.param == "live":
        return request.getfixturevalue("live")
    return LocalWorld(tmp_path, Ledger.create(tmp_path / LEDGER_FILE, b"secret", owner="owner"))
