"""Runs a local network: starts the nodes, and makes blocks whenever all of them are waiting."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress

from pydantic import SecretStr

from grail.config import Config, variable_name
from grail.envs.config import GraderConfig
from grail.localnet.display import Display
from grail.localnet.observer import Observer, WindowView
from grail.localnet.plan import TRAINER, VALIDATOR, WALLET, Node, Plan, RunFolder
from grail.network.local.network import local_store
from grail.protocol.constants import LOCAL
from grail.protocol.errors import GrailError
from grail.runtime.files import expand_home
from grail.runtime.process import Child, last_line, python_module

_LOG_FILE = "node.log"
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.1  # nodes say what they wait for in the chain's file
# The operator's own wallet, bucket and network must not reach a local node.
_OPERATOR_VARIABLES = ("GRAIL_", "BT_", "R2_", "NETUID")
# The local network has its own, whatever the operator's settings say.
_PER_NETWORK = {
    *("local_dir", "cache_dir", "state_dir", "trainer_hotkey", "train_checkpoint_window"),
    *("train_model_mode", "log_file", "metrics_port"),
}


class NodeDiedError(GrailError):
    """A node of the local network ended by itself."""


class Processes:
    """The nodes' processes, which run the same commands as an operator's, with `variables`."""

    def __init__(self, folder: RunFolder, variables: Mapping[str, str]) -> None:
        self._folder = folder
        self._variables = variables
        self.running: dict[Node, Child] = {}

    def start(
        self, node: Node, flags: Sequence[str] = (), private: Mapping[str, str] | None = None
    ) -> None:
        """Start a node, which ends when we do, however that happens.

        `private` are variables that no other node gets.
        """
        state = self._folder.state(node)
        state.mkdir(parents=True, exist_ok=True)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(_OPERATOR_VARIABLES)
        }
        own = {
            "GRAIL_LOCAL_DIR": str(self._folder.path),
            "GRAIL_CACHE_DIR": str(self._folder.cache),
            "GRAIL_STATE_DIR": str(state),
            "BT_WALLET_PATH": str(self._folder.wallets),
            "BT_WALLET_COLD": WALLET,
            "BT_WALLET_HOT": node.name,
        }
        cheat = ["--cheat", node.cheat] if node.cheat else []
        limit = {"GRAIL_MINER_MAX_GROUPS": str(node.max_groups)} if node.max_groups else {}
        self.running[node] = Child(
            python_module("grail", "--exit-with-stdin", node.command, *cheat, *flags),
            cwd=state,
            env={**inherited, **limit, **self._variables, **(private or {}), **own},
            log=state / _LOG_FILE,
            own_group=True,  # which holds its workers too
        )

    def require_alive(self) -> None:
        """Raise `NodeDiedError`, with the reason, if a node has ended."""
        for node, process in self.running.items():
            if (code := process.poll()) is not None:
                log = self._folder.state(node) / _LOG_FILE
                why = (
                    f"was killed by signal {-code} ({signal.strsignal(-code)})"
                    if code < 0
                    else f"exited with status {code}: {last_line(log).removeprefix('error: ')}"
                )
                raise NodeDiedError(f"{node.name} {why} (its log is {log})")

    def stop(self, nodes: Iterable[Node]) -> None:
        """Ask these nodes to end, and after a grace kill what is left of them."""
        stopping = {node: self.running[node] for node in nodes if node in self.running}
        try:
            for process in stopping.values():
                process.terminate()
            for process in stopping.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
        finally:  # a second Ctrl-C skips the wait, and not the kill
            for node, process in stopping.items():
                process.stop()
                del self.running[node]

    def close(self) -> None:
        """Stop all nodes."""
        self.stop(list(self.running))


class Driver:
    """Steps a local network's chain, and shows each window once it has been audited."""

    def __init__(self, folder: RunFolder, plan: Plan, display: Display) -> None:
        self._folder, self._plan, self._display = folder, plan, display
        self._ledger = folder.set_up(plan)
        self._observer = Observer(folder, plan)
        self._views: list[WindowView] = []

    def run(self, windows: int, settings: Config) -> list[WindowView]:
        """Go on until `windows` windows in all are mined, audited and trained on. Returns them.

        `settings` are those of all three roles, which every node gets, but for the grader's.
        """
        step = LOCAL.window_blocks
        last = max(windows * step, LOCAL.window_at(self._ledger.head()) - step)
        self._ledger.forget_waiters()
        variables = _node_variables(settings, len(self._plan.nodes))
        with closing(Processes(self._folder, variables)) as processes:
            for node in self._plan.nodes:
                local_store(self._folder.path, self._observer.addresses[node]).discard_unfinished()
                if node == TRAINER:
                    processes.start(node, _cleared(self._plan), _grader_variables(settings))
                elif node.command != "mine" or self._ledger.head() < last + step:
                    processes.start(node)

            # Only now, so that a change which the trainer refuses leaves the run as it was.
            self._wait_for_nodes(processes, last // step)
            self._folder.keep_plan(self._plan)

            while True:
                awaited = self._wait_for_nodes(processes, last // step)
                if awaited[self._observer.addresses[VALIDATOR]] >= last + step + LOCAL.audit_offset:
                    processes.close()
                    self._ledger.advance(last + LOCAL.audit_offset + 1)  # the last writes land
                    return self._views
                block = next_block(self._ledger.head(), min(awaited.values()))
                if block >= last + step + LOCAL.checkpoint_offset:
                    processes.stop(self._plan.miner_nodes)
                self._ledger.advance(block)

    def _wait_for_nodes(self, processes: Processes, windows: int) -> dict[str, int]:
        """Return the block that each hotkey is waiting for, once all are."""
        while True:
            processes.require_alive()
            awaited = self._ledger.waiters()
            busy = [n.name for n in processes.running if self._observer.addresses[n] not in awaited]
            number = self._ledger.head() // LOCAL.window_blocks
            self._show_new_windows(number, is_settled=not busy)
            if not busy:
                return awaited
            stage = f"window {min(number, windows)} of {windows}" if number else "starting"
            self._display.status(f"{stage}: {', '.join(busy)}")
            time.sleep(_POLL_SECONDS)

    def _show_new_windows(self, current: int, is_settled: bool) -> None:
        for number in range(self._views[-1].number + 1 if self._views else 1, current):
            if view := self._observer.window(number):
                if view.awaits_grades and not is_settled:
                    return
                self._views.append(view)
                self._display.window(view)


def next_block(head: int, first_awaited: int) -> int:
    """Return the block to go on to, once every node waits."""
    if first_awaited == head + 1:  # some node is trying again each block
        return first_awaited
    # At such a block a window can be mined, and the one before it audited and trained on, so
    # that all nodes work at once.
    return LOCAL.window_at(head - LOCAL.audit_offset) + LOCAL.window_blocks + LOCAL.audit_offset


def _node_variables(settings: Config, nodes: int) -> dict[str, str]:
    values = settings.model_dump(exclude=_PER_NETWORK, exclude_none=True)
    for field in ("ref_model_id", "teacher_model_id"):  # the trainer runs in a folder of its own
        if field in values and (folder := expand_home(values[field])).is_dir():
            values[field] = folder.absolute()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = values.setdefault("threads", max(1, (cores or 1) // nodes))
    return {variable_name(field): _as_text(value) for field, value in values.items()} | {
        "OMP_NUM_THREADS": str(threads),
        "THP_MEM_ALLOC_ENABLE": "1",  # torch's huge pages save a fifth of a training step
        "MALLOC_ARENA_MAX": "1",  # or glibc keeps freed tensors, for each thread apart
        "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(32 << 20),  # or each small tensor costs page faults
        "TOKENIZERS_PARALLELISM": "false",
    }


def _grader_variables(settings: Config) -> dict[str, str]:
    values = {field: getattr(settings, field) for field in GraderConfig.model_fields}
    if grader := values["grader"]:  # the trainer runs in a folder of its own
        values["grader"] = expand_home(grader).absolute()
    return {variable_name(field): _as_text(value) for field, value in values.items() if value}


def _cleared(plan: Plan) -> list[str]:
    """Return the flags of settings that are set to nothing. An empty variable counts as unset."""
    empty = (name for name in ("system_prompt", "chat_template") if plan.recipe.get(name) == "")
    return [f"--{name.replace('_', '-')}=" for name in empty]


def _as_text(value: object) -> str:
    if isinstance(value, SecretStr):  # it would be written as asterisks
        return value.get_secret_value()
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
