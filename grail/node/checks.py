"""A node's start-up checks, which `grail doctor` runs too.

Each returns what it found, or raises an error that gives the remedy.
"""

import logging
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from grail.network.live.backoff import ThrottledError
from grail.network.live.chain import LiveChain, SubnetLimits
from grail.network.subnet import Subnet
from grail.node.config import Role
from grail.protocol.commitment import SealKind
from grail.protocol.errors import ConfigError, OutageError

_MAX_SKEW_SECONDS = 60
_MAX_FINALITY_LAG = 10  # blocks. Beyond that, windows start late
_MIN_FREE_BYTES = 1 << 30
_FULL_WEIGHT = 65535
_LEAST_COMMITMENT_BYTES = 100  # that the chain counts for a write
# In checkpoints. The cache holds 4, and builds the next from 2 more.
_CACHED = 6
_OUTGOING = 3  # the announced one, the next, and the trial of its delta
_SAVES = 2 * 6  # each has weights and two moments in fp32

log = logging.getLogger(__name__)


def patiently(run_checks: Callable[[], None]) -> None:
    """Run checks, after as long as the endpoint asks. A node that exited would redial too soon."""
    while True:
        try:
            return run_checks()
        except ThrottledError as error:
            if error.retry_after is None:
                raise
            log.warning("%s; starting in %.0f s", error, error.retry_after)
            time.sleep(error.retry_after)


def trainer_checkpoints(saves: bool, keeps_reference: bool) -> int:
    """Return the size of a trainer's state folder, in checkpoints."""
    return _OUTGOING + _SAVES * saves + keeps_reference


def disk(cache: Path, checkpoint_bytes: int = 0, state: tuple[Path, int] | None = None) -> str:
    """Check that the cache is writable, and has room for checkpoints of this size.

    `state` is a trainer's state folder, with the checkpoints that it holds at most.
    """
    folders = [(cache, cache / "checkpoints", _CACHED, "GRAIL_CACHE_DIR")]
    if state:
        folders.append((state[0], *state, "GRAIL_STATE_DIR"))
    needs, found = Counter[int](), []  # by file system, which the folders may share
    for folder, contents, checkpoints, variable in folders:
        existing = _writable_parent(folder, variable)
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        if checkpoint_bytes:
            needs[device] += max(0, checkpoints * checkpoint_bytes - _bytes_in(contents))
        found.append(f"{free / 1e9:.1f} GB free for {folder}")
        if free < (needed := max(_MIN_FREE_BYTES, needs[device])):
            raise ConfigError(
                f"{found[-1]}, and {needed / 1e9:.1f} GB needed: make room, or set {variable}"
            )
    return ", ".join(found)


def _writable_parent(folder: Path, variable: str) -> Path:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ConfigError(
            f"cannot write in {existing} ({error.strerror}): set {variable}"
        ) from None
    return existing


def _bytes_in(folder: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # a running node has just deleted it
        for path in folder.rglob("*"):
            total += path.stat().st_size if path.is_file() else 0
    return total


def chain(subnet: Subnet) -> str:
    """Check that the chain answers, has the subnet, and finalizes its blocks."""
    try:
        head, finalized = subnet.chain.head(), subnet.chain.finalized()
        neurons = subnet.chain.metagraph(finalized).neurons
    except ThrottledError:
        raise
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
    if subnet.chain.metagraph(subnet.chain.head()).owner_hotkey == subnet.hotkey.address:
        return "the owner needs none"
    if not subnet.require_registration().validator_permit:
        raise ConfigError(
            f"hotkey {subnet.hotkey.address} has no validator permit, so it cannot set weights: "
            "add stake with btcli, and wait an epoch"
        )
    return "held"


def quota(subnet: Subnet, limits: SubnetLimits, record_bytes: int) -> str:
    """Check that an epoch's budget for commitments has room for a record in every window."""
    records = limits.commitment_bytes // max(record_bytes, _LEAST_COMMITMENT_BYTES)
    longest = records * subnet.constants.window_blocks
    found = f"{records} records fit an epoch of {limits.tempo} blocks"
    if limits.tempo > longest:
        raise ConfigError(
            f"only {found}, so its last windows get no seal and no checkpoint: "
            f"the subnet's owner must set tempo to {longest} or less"
        )
    return found


def weight_limits(limits: SubnetLimits) -> str:
    """Check that the subnet takes our weights as they are."""
    if limits.min_weights > 1:
        raise ConfigError(
            f"the subnet wants {limits.min_weights} weights or more, so none are set while fewer "
            "hotkeys earn: its owner must set min_allowed_weights to 1"
        )
    if limits.max_weight < _FULL_WEIGHT:
        raise ConfigError(
            f"the subnet clips a weight at {limits.max_weight / _FULL_WEIGHT:.1%}, which hands the "
            f"burn to miners: its owner must have MaxWeightsLimit set to {_FULL_WEIGHT}"
        )
    return "any number, and none is clipped"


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
