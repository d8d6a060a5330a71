"""What every role starts with: the cheap checks, the GPU's first, and then its supervision."""

import logging
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from grail.checkpoint.feed import CheckpointFeed
from grail.cli.connect import connect, connect_reader, is_mainnet, open_feed, require_network
from grail.cli.options import Role
from grail.cli.placing import place
from grail.cli.settings import Settings
from grail.cli.telemetry import open_events
from grail.network.lease import Lease
from grail.network.shadow import ShadowChain
from grail.network.subnet import Subnet
from grail.ops import checks
from grail.ops.janitor import holding, pruning
from grail.ops.supervisor import Heartbeat, Supervisor
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.runtime.files import exclusive
from grail.telemetry.events import Events
from grail.telemetry.logs import choose_log_outputs

if TYPE_CHECKING:
    from grail.model.device import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    subnet: Subnet
    feed: CheckpointFeed
    placement: "Placement"
    state_dir: Path
    events: Events


def role_devices(settings: Settings, role: Role) -> list[str]:
    return [settings.device, *(settings.validator_devices if role == "validator" else ())]


@contextmanager
def open_node(
    settings: Settings, role: Role, dry_run: bool = False, test_mode: bool = False
) -> Iterator[Node]:
    choose_log_outputs(settings.log_format == "json", settings.log_file)
    checks.devices(role_devices(settings, role))
    require_network(settings)
    if test_mode and role == "validator" and (dry_run or is_mainnet(settings)):
        raise ConfigError(
            "--test-mode audits only this hotkey's own rollouts, and gives all others weight 0: "
            "use it with BT_NETWORK=test or local, and without --dry-run"
        )
    heartbeat, shadow = Heartbeat(), None
    with ExitStack() as stack:
        if dry_run:
            state_dir = _scratch(stack, settings.cache_dir)
            subnet = connect_reader(settings, state_dir / "bucket", heartbeat)
            checks.chain(subnet)
            shadow = ShadowChain(subnet.chain, subnet.hotkey.address)
            subnet = replace(subnet, chain=shadow)
            log.info("this is a dry run, as %s: nothing is sent", subnet.hotkey.address)
        else:
            subnet = connect(settings, heartbeat)
            _check_standing(settings, subnet, role)
            state_dir = settings.state_dir or _default_state_dir(settings, subnet, role)
            stack.enter_context(exclusive(state_dir))
        supervisor = Supervisor(heartbeat, state_dir, settings.stall_seconds)
        is_live = not settings.local_dir  # a local network's driver watches its nodes
        events = stack.enter_context(
            open_events(
                settings,
                role,
                state_dir,
                is_live,
                lambda: not (is_live and supervisor.is_stalled()),
            )
        )
        if is_live:
            stack.enter_context(supervisor)
            if role != "validator" and not dry_run:
                lease = Lease(subnet, role, _identity(state_dir))
                stack.enter_context(holding(lease, supervisor.abort))
        if is_live if settings.prune is None else settings.prune:
            stack.enter_context(pruning(subnet, role))
        if test_mode:
            subnet = replace(subnet, only_miner=_test_miner(subnet, role))

        placement = place(settings)
        if shadow:
            _print_writes(settings, subnet, shadow, role)
        yield Node(subnet, open_feed(settings, subnet), placement, state_dir, events)


def _check_standing(settings: Settings, subnet: Subnet, role: Role) -> None:
    checks.chain(subnet)
    checks.registration(subnet)
    checks.bucket_keys(subnet)
    checks.record(subnet, role)
    # These can come right while the node runs.
    passing = [partial(checks.disk, settings.cache_dir, role), partial(checks.clock, subnet)]
    for check in passing + ([partial(checks.permit, subnet)] if role == "validator" else []):
        try:
            check()
        except ConfigError as error:
            log.warning("%s", error)


def _default_state_dir(settings: Settings, subnet: Subnet, role: Role) -> Path:
    name = f"{role}-{subnet.hotkey.address}"
    if settings.local_dir:
        return settings.local_dir / "nodes" / name
    # A history from testnet must not follow its hotkey to mainnet.
    return settings.cache_dir / "nodes" / f"{settings.network}-{settings.netuid}" / name


def _scratch(stack: ExitStack, parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.TemporaryDirectory(prefix="dry-run-", dir=parent, ignore_cleanup_errors=True)
    return Path(stack.enter_context(folder))


def _identity(state_dir: Path) -> str:
    """Only one process at a time holds this folder on this host. A copy elsewhere is another."""
    inode = state_dir.stat().st_ino
    return tagged_hash("node", socket.gethostname(), bytes(state_dir), inode).hex()


def _test_miner(subnet: Subnet, role: Role) -> str:
    neurons = subnet.chain.metagraph(subnet.chain.head()).neurons.values()
    first = min(neurons, key=lambda neuron: neuron.uid)
    hotkey = subnet.hotkey.address if role == "validator" else first.hotkey
    log.warning("test mode: only the rollouts of %s are used", hotkey)
    return hotkey


def _print_writes(settings: Settings, subnet: Subnet, shadow: ShadowChain, role: Role) -> None:
    from grail.cli.engines import EnginePlan
    from grail.model.language_model import LanguageModel
    from grail.ops.dry_run import SelfAudit, print_weights

    shadow.on_weights = print_weights
    if role == "miner":
        model = LanguageModel(EnginePlan.of(settings).provers()[0])  # the engine fills its own GPU
        shadow.on_commit = SelfAudit(subnet, open_feed(settings, subnet), model)
