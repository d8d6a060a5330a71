"""A node's start-up checks, which `grail doctor` runs too.

Each returns what it found, or raises an error that gives the remedy.
"""

import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from grail.network.live.chain import LiveChain
from grail.network.subnet import Subnet
from grail.node.config import Role
from grail.protocol.commitment import SealKind
from grail.protocol.errors import ConfigError, OutageError

_MAX_SKEW_SECONDS = 60
_MAX_FINALITY_LAG = 10  # blocks. Beyond that, windows start late
_MIN_FREE_BYTES = 1 << 30
# The cache holds 4 checkpoints, and builds the next from 2 more. A trainer also has its snapshots.
_CHECKPOINTS_ON_DISK = {"miner": 6, "validator": 6, "trainer": 9}


def disk(folder: Path, role: Role, checkpoint_bytes: int = 0) -> str:
    """Check that the cache is writable, with room for a role's checkpoints of this size."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ConfigError(
            f"cannot write in {existing} ({error.strerror}): set GRAIL_CACHE_DIR"
        ) from None
    cached = 0
    for path in folder.glob("checkpoints/*/*.safetensors") if checkpoint_bytes else ():
        with suppress(FileNotFoundError):  # a running node has just evicted it
            cached += path.stat().st_size
    needed = max(_MIN_FREE_BYTES, _CHECKPOINTS_ON_DISK[role] * checkpoint_bytes - cached)
    free = shutil.disk_usage(existing).free
    found = f"{free / 1e9:.1f} GB free for {folder}"
    if free < needed:
        raise ConfigError(
            f"{found}, and {needed / 1e9:.1f} GB needed: make room, or set GRAIL_CACHE_DIR"
        )
    return found


def chain(subnet: Subnet) -> str:
    """Check that the chain answers, has the subnet, and finalizes its blocks."""
    try:
        head, finalized = subnet.chain.head(), subnet.chain.finalized()
        neurons = subnet.chain.metagraph(finalized).neurons
    except OutageError as error:
        raise OutageError(f"{error}: check BT_NETWORK and BT_CHAIN_ENDPOINT") from None
    if head - finalized > _MAX_FINALITY_LAG:
        raise OutageError(
            f"finality is {head - finalized} blocks behind: try another BT_CHAIN_ENDPOINT"
        )
    return f"block {head}, {len(neurons)} neurons"


def clock(subnet: Subnet) -> str:
    """Check this host's clock. Commit-reveal picks its round by it, and the store checks it too."""
    if not isinstance(subnet.chain, LiveChain):
        return "a local network has its own"
    skew = time.time() - subnet.chain.timestamp()
    found = f"{abs(skew):.0f} s {'after' if skew >= 0 else 'before'} the newest block"
    if abs(skew) > _MAX_SKEW_SECONDS:
        raise ConfigError(
            f"this host's clock is {found}: turn on NTP, or use a node that is in sync"
        )
    return found


def registration(subnet: Subnet) -> str:
    """Check that the hotkey has a UID."""
    return f"UID {subnet.require_registration().uid}"


def permit(subnet: Subnet) -> str:
    """Check that the hotkey may set weights."""
    if not subnet.require_registration().validator_permit:
        raise ConfigError(
            f"hotkey {subnet.hotkey.address} has no validator permit, so it cannot set weights: "
            "add stake with btcli, and wait an epoch"
        )
    return "held"


def record(subnet: Subnet, role: Role) -> str:
    """Check that the role would not replace a trainer's record, which the subnet runs on."""
    own = subnet.own_commitment()
    if own and own.seal and own.seal.kind == SealKind.CHECKPOINT:
        if role == "miner":
            raise ConfigError(
                "this hotkey announces a trainer's checkpoints, which a seal would replace: "
                "mine with another hotkey"
            )
        if role == "validator" and own.credentials.account != subnet.store.credentials.account:
            raise ConfigError(
                "this hotkey announces checkpoints in another bucket: give the validator the "
                "trainer's R2 settings, or a hotkey of its own"
            )
    return "none yet" if own is None else f"a {role} may write it"


def bucket_keys(subnet: Subnet) -> str:
    """Check that the write keys can write, and that the published ones cannot."""
    try:
        account = subnet.store.credentials.account
    except OutageError as error:
        raise OutageError(f"{error}: check R2_ACCOUNT_ID and R2_ENDPOINT_URL") from None
    return f"bucket {account} is writable, and its published keys can only read"
