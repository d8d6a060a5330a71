"""A node's state folder: where it is, and which chain and subnet it belongs to."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from grail.network.subnet import Subnet
from grail.node.config import NodeConfig, Role
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.hashing import tagged_hash
from grail.protocol.schema import Count, Digest, Record, parse_json
from grail.runtime.files import expand_home, read_limited
from grail.telemetry.events import EVENTS_FILE

MARK_FILE = "subnet.json"
_MARK_BYTES = 4096
_EVENTS_TAIL_BYTES = 1 << 16
_AHEAD_WINDOWS = 4  # a trainer publishes for two windows ahead, and an endpoint may lag

log = logging.getLogger(__name__)


class _Mark(Record):
    """Says on which chain and subnet a folder was last opened, and at which block."""

    format: Literal[1] = 1
    subnet: str
    block: Count
    checksum: Digest  # or a damaged mark would pass for another subnet's

    @classmethod
    def of(cls, subnet: str, block: int) -> "_Mark":
        return cls(subnet=subnet, block=block, checksum=tagged_hash("state", subnet, block).hex())


def state_folder(config: NodeConfig, role: Role, address: str) -> Path:
    """Return a node's state folder. One that an earlier release made in the cache is kept."""
    name = f"{role}-{address}"
    if config.state_dir:
        return config.state_dir
    if config.local_dir:
        return config.local_dir / "nodes" / name
    # A history from testnet must not follow its hotkey to mainnet.
    own = Path(f"{config.network}-{config.netuid}", name)
    home = expand_home(os.environ.get("XDG_STATE_HOME") or "~/.local/state").absolute()
    folder, cached = home / "grail" / own, config.cache_dir / "nodes" / own
    if folder.exists() or not cached.exists():
        return folder
    log.warning("clearing the cache would lose our state: move %s to %s", cached, folder)
    return cached


def bind_state(folder: Path, subnet: Subnet) -> None:
    """Mark a folder as this subnet's. Raise `ConfigError` if it holds another's state."""
    path, ours, head = folder / MARK_FILE, subnet.chain.identity(), subnet.chain.head()
    mark = _read_mark(path)
    if mark and mark.subnet != ours:
        raise ConfigError(
            f"{folder} holds the state of {mark.subnet}, and this node joins {ours}: check "
            "BT_NETWORK, BT_CHAIN_ENDPOINT and NETUID, or move that folder away"
        )
    # A test chain that was reset can have its old identity.
    reached = mark.block if mark else _last_window(folder / EVENTS_FILE)
    if reached > head + _AHEAD_WINDOWS * subnet.constants.window_blocks:
        raise ConfigError(
            f"{folder} holds state from block {reached}, and this chain is at {head}: if it is "
            "the right chain and in sync, move that folder away"
        )
    try:
        draft = path.with_suffix(".new")
        draft.write_text(_Mark.of(ours, head).model_dump_json() + "\n")
        draft.replace(path)
    except OSError as error:
        log.error("cannot write %s: %s", path, error.strerror)


def _read_mark(path: Path) -> _Mark | None:
    try:
        mark = parse_json(_Mark, read_limited(path, _MARK_BYTES), "it", _MARK_BYTES)
        if mark == _Mark.of(mark.subnet, mark.block):
            return mark
    except FileNotFoundError:
        return None
    except (OSError, MalformedError):
        pass
    log.warning("%s is damaged or of a later release, and is written again", path)
    return None


def _last_window(events: Path) -> int:
    """Return the window of the last event that has one, or 0."""
    with suppress(OSError), events.open("rb") as file:
        file.seek(max(0, events.stat().st_size - _EVENTS_TAIL_BYTES))
        for line in reversed(file.read().splitlines()):
            with suppress(ValueError, TypeError, KeyError, OverflowError):
                return int(json.loads(line)["window"])
    return 0
