"""Where a node's state lives, whose it is, and whether the node does its work."""

import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE, connect_local
from grail.network.wallet import Hotkey
from grail.node.config import NodeConfig
from grail.node.health import WorkWatch
from grail.node.state import MARK_FILE, bind_state, state_folder
from grail.node.supervisor import Heartbeat, Supervisor
from grail.protocol.errors import ConfigError
from grail.telemetry.events import Events

HOTKEY = Hotkey.from_seed(bytes(32))


def chain(folder, secret, head):
    folder.mkdir()
    Ledger.create(folder / LEDGER_FILE, secret, HOTKEY.address).advance(head)
    return connect_local(folder, HOTKEY)


def test_state_is_not_in_the_cache_unless_a_release_left_it_there(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    config = NodeConfig(netuid=7, cache_dir=tmp_path / "cache")
    new = tmp_path / ".local/state/grail/finney-7/miner-us"
    assert state_folder(config, "miner", "us") == new
    (old := tmp_path / "cache/nodes/finney-7/miner-us").mkdir(parents=True)
    assert state_folder(config, "miner", "us") == old
    new.mkdir(parents=True)
    assert state_folder(config, "miner", "us") == new


def test_a_folder_serves_one_chain(tmp_path):
    first = chain(tmp_path / "first", b"first", 5000)
    bind_state(tmp_path, first)
    with pytest.raises(ConfigError, match="holds the state of"):
        bind_state(tmp_path, chain(tmp_path / "second", b"second", 5000))
    with pytest.raises(ConfigError, match="from block 5000, and this chain is at 30"):
        bind_state(tmp_path, chain(tmp_path / "reset", b"first", 30))
    bind_state(tmp_path, first)


def test_a_damaged_mark_is_written_again(tmp_path, caplog):
    subnet, path = chain(tmp_path / "chain", b"", 100), tmp_path / MARK_FILE
    bind_state(tmp_path, subnet)
    whole = path.read_bytes()
    for damaged in (b"", whole.replace(b":100,", b":900,"), whole.replace(b't":"', b't":"x')):
        path.write_bytes(damaged)
        bind_state(tmp_path, subnet)
        assert path.read_bytes() == whole
    assert caplog.text.count("is damaged") == 3


def test_a_released_folder_opens_unless_its_windows_lie_beyond_the_head(tmp_path):
    Events(tmp_path).emit("published", window=5040)
    Events(tmp_path).emit("stopped", step=1)
    with pytest.raises(ConfigError, match="from block 5040"):
        bind_state(tmp_path, chain(tmp_path / "lower", b"", 100))
    bind_state(tmp_path, chain(tmp_path / "its own", b"", 4990))
    assert (tmp_path / MARK_FILE).exists()


@pytest.mark.parametrize(
    ("role", "useless", "useful"),
    [
        ("miner", ("mined", {}), ("sealed", {"spare_blocks": 0})),
        ("miner", ("sealed", {"spare_blocks": -1}), ("sealed", {"spare_blocks": 0})),
        ("trainer", ("trained", {}), ("published", {})),
        (
            "validator",
            ("audited", {"miners": 2, "accepted": 0, "rejected": 0}),
            ("audited", {"miners": 0, "accepted": 0, "rejected": 0}),
        ),
    ],
)
def test_a_node_without_useful_work_is_idle_and_says_why(
    tmp_path, monkeypatch, role, useless, useful
):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("grail.node.health.time", clock)
    watch = WorkWatch(role, 1800)
    events = Events(tmp_path, [watch.on_event])
    supervisor = Supervisor(Heartbeat(), tmp_path, 1800, watch.why_idle)
    with watch.listening():
        logging.getLogger("grail.role").warning("skipping window %d: %s", 30, "no\ncheckpoint")
    assert supervisor.health().status == "ok"

    clock.monotonic = lambda: 1801
    events.emit(useless[0], **useless[1])
    assert supervisor.health().status == "idle"
    assert supervisor.health().reason.endswith("last warning: skipping window 30: no\\ncheckpoint")
    events.emit(useful[0], **useful[1])
    assert supervisor.health().status == "ok"


@pytest.mark.parametrize(
    ("fault", "no_cure", "cure"),
    [("weights_refused", "audited", "weights"), ("weights_lost", "weights", "weights_confirmed")],
)
def test_a_validator_whose_weights_stay_off_the_chain_is_idle(monkeypatch, fault, no_cure, cure):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("grail.node.health.time", clock)
    watch, audit = WorkWatch("validator", 1800), {"miners": 1, "accepted": 8, "rejected": 0}
    for now in (0, 1800, 1801):
        assert watch.why_idle() is None
        clock.monotonic = lambda now=now: now
        for event in (fault, "audited", no_cure):
            watch.on_event(event, audit | {"why": "no permit"})
    assert watch.why_idle() == "its weights have not reached the chain for 1801 s: no permit"
    watch.on_event(cure, {})
    assert watch.why_idle() is None


def test_a_containers_state_is_on_its_volume_and_outside_its_cache(monkeypatch):
    dockerfile = (Path(__file__).parents[2] / "docker/Dockerfile").read_text()
    home, cache = (re.search(rf" {n}=(\S+)", dockerfile)[1] for n in ("HOME", "GRAIL_CACHE_DIR"))
    monkeypatch.setenv("HOME", home)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    folder = state_folder(NodeConfig(netuid=7, cache_dir=cache), "trainer", "us")
    assert folder.is_relative_to("/state") and not folder.is_relative_to(cache)
