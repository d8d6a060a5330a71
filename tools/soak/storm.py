"""Runs the nodes as `grail localnet` does, and harms them."""

import os
import random
import sqlite3
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from grail.localnet.driver import NodeDiedError, Processes, next_block
from grail.localnet.plan import TRAINER, Node
from grail.network.local.network import LEDGER_FILE
from tools.soak import damage
from tools.soak.network import REVISION_SETTINGS, STEP, VALIDATORS, Network, NodeFolder
from tools.soak.witness import Witness

OUTAGE_SHARE = STALL_SHARE = 0.1  # of the windows
LONGEST_DOWNTIME = 3  # windows
PATIENCE_SECONDS = 300  # for the nodes to finish what a block allows
CALM_WINDOWS = 3  # at either end

_COLD_DAMAGE_CHANCE = 0.7  # that a killed node also loses something, which only a start reads
_RETRY_BLOCKS = 6  # made at once while a node tries again each block
_MOST_DEATHS = 10


@dataclass(frozen=True)
class Fault:
    window: int  # by number
    kind: str
    node: Node | None = None


@dataclass(frozen=True)
class DiskUse:
    size: int  # of what must stay level
    entries: int  # likewise, files and folders
    manifests: int  # of checkpoints
    records: int  # bytes


class Storm:
    def __init__(self, path: Path, seed: int, revisions: list[int]) -> None:
        """`revisions` has the one to start with, and then any to cross to."""
        self.rng, self.network = random.Random(seed), Network(path, seed, revisions[0])
        self.revisions = revisions
        self.witness, self._ledger = Witness(self.network), self.network.ledger
        self._launchers = {
            node: Processes(NodeFolder(path, node), self.network.settings)
            for node in self.network.nodes
        }
        self.faults: list[Fault] = []
        self.deaths: list[str] = []  # of nodes that nobody killed
        self.orphans: list[psutil.Process] = []  # the killed nodes' children
        # For each process of each node, its memory and open files in each window.
        self.usage: dict[tuple[Node, int], list[tuple[int, int]]] = defaultdict(list)
        self.disk: list[DiskUse] = []
        self._down_until: dict[Node, int] = {}

    def run(self, windows: int, kills: int, damages: int) -> None:
        """No node is killed in the last sixth, so that each lives long enough to show a leak."""
        began, rng, due = time.monotonic(), self.rng, defaultdict(list)
        stormy = range(CALM_WINDOWS, windows - CALM_WINDOWS)
        deadly = range(CALM_WINDOWS, windows * 5 // 6)
        for fault, share in ((self._fail_store, OUTAGE_SHARE), (self._stall_chain, STALL_SHARE)):
            for number in rng.sample(stormy, round(share * windows)):
                due[number].append(fault)
        for first in range(0, kills, 2):  # in pairs, since starts take most of the run's time
            due[rng.choice(deadly)][:0] = [self._kill_one] * min(2, kills - first)
        kinds = [
            (role, kind)
            for place in (damage.IN_BUCKET, damage.ON_DISK)
            for role, kinds in place.items()
            for kind in kinds
        ] + [("train", "copy")] * (2 in self.revisions)
        for turn in range(damages):  # each kind in turn, so that none is left out
            role, kind = kinds[turn % len(kinds)]
            victim = rng.choice([node for node in self.network.nodes if node.command == role])
            due[rng.choice(stormy)].insert(0, lambda n=victim, k=kind: self._damage_soon(n, k))
        due[rng.choice(deadly[: len(deadly) // 2])].insert(0, self._change_owner)
        if len(self.revisions) > 1:
            due[windows // 3].insert(0, self._change_revision)

        with ExitStack() as stack:
            for node, launcher in self._launchers.items():
                stack.enter_context(closing(launcher)).start(node)
            while (number := self.network.window) <= windows + 1:
                self._wake(everyone=number >= windows - CALM_WINDOWS)
                for fault in due.pop(number, []):
                    fault()
                self.faults += [Fault(number, "down", node) for node in self._down_until]
                self._advance(lambda n=number: self.network.window > n)
                self._measure()
                self._say(f"of {windows} is over after {time.monotonic() - began:.0f} s", number)
        self.seconds = time.monotonic() - began

    def counts(self) -> dict[str, int]:
        """Count the faults by kind."""
        return dict(sorted(Counter(f.kind for f in self.faults if f.kind != "down").items()))

    @property
    def _running(self) -> dict:
        return {n: p for each in self._launchers.values() for n, p in each.running.items()}

    def _say(self, text: str, number: int | None = None) -> None:
        print(f"window {self.network.window if number is None else number} {text}", file=sys.stderr)

    def _note(self, kind: str, node: Node | None = None, detail: str = "") -> None:
        self.faults.append(Fault(self.network.window, kind, node))
        self._say(f"has a fault: {kind} {node.name if node else ''} {detail}".rstrip())

    def _advance(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            awaited, head = self._settle(), self._ledger.head()
            block = next_block(head, awaited)
            if block == head + 1:
                block = min(head + _RETRY_BLOCKS, next_block(head, head + STEP))
            self._ledger.advance(block)

    def _settle(self) -> int:
        """Wait until all nodes do, and return the first block that one waits for."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            self._restart_the_dead()
            awaited = self._ledger.waiters()
            waits = {node.name: awaited.get(self.network.addresses[node]) for node in self._running}
            if all(waits.values()):
                self.witness.look()
                return min(waits.values())
            time.sleep(0.02)
        raise SystemExit(f"a node has stalled, {waits}: see the logs in {self.network.path}")

    def _restart_the_dead(self) -> None:
        """That breaks an invariant, and the rest of the run may show more."""
        for node, launcher in self._launchers.items():
            try:
                launcher.require_alive()
            except NodeDiedError as error:
                self.deaths.append(f"in window {self.network.window}, {error}")
                self._note("died", node, str(error))
                if len(self.deaths) == _MOST_DEATHS:
                    raise SystemExit("\n".join(self.deaths)) from None
                launcher.close()
                self._ledger.forget_waiters(self.network.addresses[node])
                launcher.start(node)

    def _kill_one(self) -> None:
        rng, running = self.rng, self._running
        time.sleep(rng.uniform(0, 0.5))  # while they are at work
        # Uneven odds, so that one honest miner and one validator live longer still.
        odds = zip(self.network.nodes, [4, 4, 0.3, 3, 0.3, 1], strict=True)
        [victim] = rng.choices(self.network.nodes, [o * (node in running) for node, o in odds])
        self._kill(victim)
        if rng.random() < _COLD_DAMAGE_CHANCE:
            for kind in rng.sample(damage.ON_DISK[victim.command], 2):
                self._damage(victim, kind)
        downtime = rng.choice([0, 0, 0, 1, LONGEST_DOWNTIME]) if len(self._down_until) < 2 else 0
        self._down_until[victim] = self._ledger.head() + downtime * STEP
        self._wake()

    def _kill(self, node: Node) -> None:
        """Only the node's own process, so that its children must end by themselves."""
        process = self._launchers[node].running.pop(node)
        self.orphans += psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.communicate()
        self._note("kill", node)
        self._ledger.forget_waiters(self.network.addresses[node])

    def _wake(self, everyone: bool = False) -> None:
        for node, block in list(self._down_until.items()):
            if everyone or block <= self._ledger.head():
                del self._down_until[node]
                self._launchers[node].start(node)

    def _damage_soon(self, node: Node, kind: str) -> None:
        """In the midst of the window's work, or after it, when nobody has read what it made."""
        if self.rng.random() < 0.5:
            time.sleep(self.rng.uniform(0, 0.3))
        else:
            self._settle()
        self._damage(node, kind)

    def _damage(self, node: Node, kind: str) -> None:
        with suppress(FileNotFoundError):  # its node has just removed it
            paths = damage.targets(self.network, node, kind, self.rng)
            self.witness.look()
            for path in paths:
                way = damage.harm(path, self.rng)
                if path == paths[0]:
                    name = path.relative_to(self.network.path) if len(paths) == 1 else "all"
                    self._note(kind, node, f"{name} {way}")

    def _change_owner(self) -> None:
        """A local chain's owner is read at a node's start, so the validators are started again."""
        self._settle()
        self._ledger.query("UPDATE chain SET owner = ?", (self.network.heir,))
        self._note("owner")
        for node in self._running.keys() & VALIDATORS:
            self._kill(node)
            self._launchers[node].start(node)

    def _change_revision(self) -> None:
        """Only the trainer is started again. The others follow its policy."""
        self._settle()
        self.network.settings |= REVISION_SETTINGS[self.revisions[-1]]
        self._note("revision", TRAINER)
        if TRAINER in self._running:
            self._kill(TRAINER)
            self._launchers[TRAINER].start(TRAINER)

    def _fail_store(self) -> None:
        """A link to itself, through which every read and write fails, for up to 6 blocks."""
        time.sleep(self.rng.uniform(0, 0.5))
        self._note("store outage")
        self.network.point_store_at("store")
        for _ in range(self.rng.randint(1, 6)):
            time.sleep(0.2)
            self._ledger.advance(self._ledger.head() + 1)
        self.network.point_store_at("buckets")

    def _stall_chain(self) -> None:
        """No block is made, and every write hangs."""
        self._note("chain stall")
        with closing(sqlite3.connect(self.network.path / LEDGER_FILE, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(self.rng.uniform(0.5, 2))

    def _measure(self) -> None:
        for node, process in self._running.items():
            with suppress(psutil.Error):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                sample = sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)
                self.usage[node, process.pid].append(sample)
        sizes, entries = [0, 0], 0
        for folder, inner, names in os.walk(self.network.path):  # which bears folders that vanish
            for path in (Path(folder, name) for name in inner + names):
                with suppress(OSError):
                    sizes[is_record(path)] += path.lstat().st_size
                    entries += not is_record(path)
        manifests = self.network.bucket(TRAINER).glob("checkpoints/*/manifest.json")
        with suppress(FileNotFoundError):
            self.disk.append(DiskUse(sizes[0], entries, len(list(manifests)), sizes[1]))


def is_record(path: Path) -> bool:
    """Logs, reports and the chain, which are kept for longer than a soak."""
    return (
        path.name in ("node.log", "events.jsonl")
        or path.name.startswith(LEDGER_FILE)
        or path.parent.parent.name == "reports"
    )
