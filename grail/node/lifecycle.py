"""Opens a node: the cheap checks, the GPU's first, and then its supervision."""

import logging
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from grail.checkpoint.feed import CheckpointFeed
from grail.model.device import DeviceConfig, require_devices
from grail.network.lease import Lease
from grail.network.shadow import ShadowChain
from grail.network.subnet import Subnet
from grail.node import checks
from grail.node.config import NodeConfig, Role
from grail.node.connect import connect, connect_reader, open_feed, require_network
from grail.node.health import IDLE_WINDOWS, WorkWatch
from grail.node.state import bind_state, state_folder
from grail.node.supervisor import Heartbeat, Supervisor, holding, pruning
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.reports import prune_reports
from grail.runtime.files import exclusive
from grail.telemetry.events import Events
from grail.telemetry.logs import choose_log_outputs
from grail.telemetry.sinks import open_events

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """What a role runs on: its network, the trainer's checkpoints, its folder and its events."""

    subnet: Subnet
    feed: CheckpointFeed
    state_dir: Path
    events: Events


@contextmanager
def open_node(
    config: NodeConfig,
    role: Role,
    dry_run: bool = False,
    test_mode: bool = False,
    other_devices: Sequence[str] = (),
    audit_device: DeviceConfig | None = None,
) -> Iterator[Node]:
    """Check a role's set-up, join its network, and supervise it until the block ends.

    `other_devices` must exist as the config's own does. A dry run with an `audit_device` audits
    its own seals there.
    """
    choose_log_outputs(config.log_format == "json", config.log_file)
    require_devices([config.device, *other_devices])
    require_network(config)
    if test_mode and role == "validator" and (dry_run or config.is_mainnet):
        raise ConfigError(
            "--test-mode audits only this hotkey's own rollouts, and gives all others weight 0: "
            "use it with BT_NETWORK=test or local, and without --dry-run"
        )
    heartbeat, shadow = Heartbeat(), None
    with ExitStack() as stack:
        if dry_run:
            state_dir = Path(stack.enter_context(_scratch(config.cache_dir)))
            subnet = connect_reader(config, state_dir / "bucket", heartbeat)
            checks.chain(subnet)
            shadow = ShadowChain(subnet.chain, subnet.hotkey.address)
            subnet = replace(subnet, chain=shadow)
            log.info("this is a dry run, as %s: nothing is sent", subnet.hotkey.address)
        else:
            subnet = connect(config, heartbeat)
            checks.patiently(partial(_check_set_up, config, subnet, role))
            state_dir = state_folder(config, role, subnet.hotkey.address)
            stack.enter_context(exclusive(state_dir))
            bind_state(state_dir, subnet)
        idle_seconds = IDLE_WINDOWS * subnet.constants.window_blocks * subnet.chain.block_seconds
        work = WorkWatch(role, max(idle_seconds, config.stall_seconds))
        supervisor = Supervisor(heartbeat, state_dir, config.stall_seconds, work.why_idle)
        is_live = not config.local_dir  # a local network's driver watches its nodes

        def is_healthy() -> bool:
            return not is_live or supervisor.health().status == "ok"

        events = stack.enter_context(
            open_events(
                config,
                role,
                state_dir,
                is_live,
                is_healthy,
                explain=lambda: str(supervisor.health()),
                sinks=[work.on_event],
            )
        )
        if is_live:
            stack.enter_context(work.listening())
            stack.enter_context(supervisor)
            if role != "validator" and not dry_run:
                lease = Lease(subnet, role, _identity(state_dir))
                stack.enter_context(holding(lease, supervisor.abort))
        if (is_live if config.prune is None else config.prune) and (prune := _pruner(role)):
            stack.enter_context(pruning(subnet, prune))
        if test_mode:
            subnet = replace(subnet, only_miner=_test_miner(subnet, role))

        config.activate()
        if shadow:
            from grail.node.dry_run import SelfAudit, print_weights

            shadow.on_weights = print_weights
            if audit_device:
                shadow.on_commit = SelfAudit(subnet, open_feed(config, subnet), audit_device)
        yield Node(subnet, open_feed(config, subnet), state_dir, events)


def _check_set_up(config: NodeConfig, subnet: Subnet, role: Role) -> None:
    checks.chain(subnet)
    checks.registration(subnet)
    checks.bucket_keys(subnet)
    checks.record(subnet, role)
    # These can come right while the node runs.
    passing = [partial(checks.disk, config.cache_dir), partial(checks.clock, subnet)]
    for check in passing + ([partial(checks.permit, subnet)] if role == "validator" else []):
        try:
            check()
        except ConfigError as error:
            log.warning("%s", error)


def _scratch(parent: Path) -> tempfile.TemporaryDirectory[str]:
    parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="dry-run-", dir=parent, ignore_cleanup_errors=True)


def _identity(state_dir: Path) -> str:
    """Name a lease's holder by host and folder, which one process holds. A copy is another."""
    inode = state_dir.stat().st_ino
    return tagged_hash("node", socket.gethostname(), bytes(state_dir), inode).hex()


def _pruner(role: Role) -> Callable[[Subnet, int], None] | None:
    """Return what deletes a role's old objects. The trainer prunes as it publishes."""
    if role == "miner":
        from grail.submissions.writer import prune_submissions  # imports torch

        return prune_submissions
    return prune_reports if role == "validator" else None


def _test_miner(subnet: Subnet, role: Role) -> str:
    neurons = subnet.chain.metagraph(subnet.chain.head()).neurons.values()
    first = min(neurons, key=lambda neuron: neuron.uid)
    hotkey = subnet.hotkey.address if role == "validator" else first.hotkey
    log.warning("test mode: only the rollouts of %s are used", hotkey)
    return hotkey
