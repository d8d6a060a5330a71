"""Runs the nodes as `grail localnet` does, and harms them."""

import os
import random
import sqlite3
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil

from grail.localnet.driver import Processes, next_block
from grail.localnet.plan import TRAINER, VALIDATOR, Node, Plan, RunFolder
from grail.network.local.network import LEDGER_FILE
from grail.protocol.constants import LOCAL
from tests.support.models import write_tiny_model

VALIDATORS = (VALIDATOR, Node("validator-2", "validate"))
SETTINGS = {
    "GRAIL_DEVICE": "cpu",
    "GRAIL_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "GRAIL_ENV_ID": "open_ended",
    "GRAIL_GEN_MAX_TOKENS": "16",
    "GRAIL_GEN_TEMPERATURE": "1",
    "GRAIL_TRAINER_LR": "1e-5",
    "GRAIL_TRAINER_SAVE_STEPS": "2",
    "GRAIL_TRAINER_EVAL_PROBLEMS": "4",
    "GRAIL_PRUNE": "true",
}
STEP = LOCAL.window_blocks
OUTAGE_CHANCE = STALL_CHANCE = 0.1  # in a window
PATIENCE_SECONDS = 600  # for the nodes to finish what a block allows


class TwoValidators(Plan):
    @property
    def nodes(self) -> list[Node]:
        return [TRAINER, *VALIDATORS, *self.miner_nodes]


class Storm:
    def __init__(self, path: Path, seed: int) -> None:
        self.rng, self.folder = random.Random(seed), RunFolder(path)
        model = str(write_tiny_model(path / "model"))
        self.plan = TwoValidators(
            seed=seed,
            model=model,
            model_folder=model,
            env="open_ended",
            recipe={},
            miners=2,
            cheats=("best-of-n",),
        )
        self.ledger = self.folder.set_up(self.plan)
        self.addresses = {node: self.folder.hotkey(node).address for node in self.plan.nodes}
        self.processes = Processes(self.folder, SETTINGS | {"GRAIL_TRAIN_MODEL_ID": model})
        self.faults: Counter[str] = Counter()
        self.orphans: list[psutil.Process] = []  # the killed nodes' children
        # For each process of each node, its memory and open files in each window.
        self.usage: dict[tuple[Node, int], list[tuple[int, int]]] = defaultdict(list)
        self.disk: list[tuple[int, int]] = []  # bytes that must stay level, and of records
        self._down_until: dict[Node, int] = {}
        (path / "buckets").mkdir()
        self._point_store_at("buckets")

    def run(self, windows: int, kills: int) -> None:
        """No node is killed in the last sixth, so that each lives long enough to show a leak."""
        began, rng = time.monotonic(), self.rng
        # Uneven odds, so that one honest miner and one validator live longer still.
        odds = [4, 4, 0.3, 4, 0.3, 2]
        due = Counter(rng.randrange(3, windows * 5 // 6) for _ in range(kills))
        with closing(self.processes):
            for node in self.plan.nodes:
                self.processes.start(node)
            while (number := self.ledger.head() // STEP) <= windows + 1:
                self._wake(everyone=number >= windows)
                for _ in range(due.pop(number, 0)):
                    time.sleep(rng.uniform(0, 0.8))  # while they are at work
                    running = [node in self.processes.running for node in self.plan.nodes]
                    [victim] = rng.choices(
                        self.plan.nodes, [o * r for o, r in zip(odds, running, strict=True)]
                    )
                    self._kill(victim)
                if 3 <= number < windows and rng.random() < OUTAGE_CHANCE:
                    self._fail_store()
                if 3 <= number < windows and rng.random() < STALL_CHANCE:
                    self._stall_chain()
                self._advance(lambda n=number: self.ledger.head() // STEP > n)
                self._measure()
                print(f"window {number} of {windows}: {dict(self.faults)}", file=sys.stderr)
        self.seconds = time.monotonic() - began

    def _advance(self, is_done) -> None:
        while not is_done():
            deadline = time.monotonic() + PATIENCE_SECONDS
            while True:
                self.processes.require_alive()
                awaited = self.ledger.waiters()
                waits = [awaited.get(self.addresses[node]) for node in self.processes.running]
                if all(waits):
                    break
                if time.monotonic() > deadline:
                    raise SystemExit(f"a node has stalled: see the logs in {self.folder.path}")
                time.sleep(0.02)
            self.ledger.advance(next_block(self.ledger.head(), min(waits)))

    def _kill(self, node: Node) -> None:
        """Only the node's own process, so that its children must end by themselves."""
        process = self.processes.running.pop(node)
        self.orphans += psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.communicate()
        self.ledger.forget_waiters(self.addresses[node])
        self.faults[f"{node.command} killed"] += 1
        downtime = self.rng.choice([0, 0, 0, 1, 3]) if len(self._down_until) < 2 else 0
        self._down_until[node] = self.ledger.head() + downtime * STEP
        self._wake()

    def _wake(self, everyone: bool = False) -> None:
        for node, block in list(self._down_until.items()):
            if everyone or block <= self.ledger.head():
                del self._down_until[node]
                self.processes.start(node)

    def _fail_store(self) -> None:
        """A link to itself, through which every read and write fails, for up to 6 blocks."""
        time.sleep(self.rng.uniform(0, 0.5))
        self.faults["store outages"] += 1
        self._point_store_at("store")
        for _ in range(self.rng.randint(1, 6)):
            time.sleep(0.4)
            self.ledger.advance(self.ledger.head() + 1)
        self._point_store_at("buckets")

    def _stall_chain(self) -> None:
        """No block is made, and every write hangs."""
        self.faults["chain stalls"] += 1
        with closing(sqlite3.connect(self.folder.path / LEDGER_FILE, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(self.rng.uniform(1, 4))

    def _point_store_at(self, name: str) -> None:
        link = self.folder.path / "store.new"
        link.symlink_to(name)
        link.replace(self.folder.path / "store")

    def _measure(self) -> None:
        for node, process in self.processes.running.items():
            with suppress(psutil.Error):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                sample = sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)
                self.usage[node, process.pid].append(sample)
        sizes = [0, 0]
        for folder, _, names in os.walk(self.folder.path):  # which bears folders that vanish
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    sizes[is_record(path)] += path.stat().st_size
        self.disk.append(tuple(sizes))


def is_record(path: Path) -> bool:
    """Logs, reports, checkpoints' manifests and the chain, which are kept longer than a soak."""
    return (
        path.name in ("node.log", "events.jsonl")
        or path.name.startswith(LEDGER_FILE)
        or "reports" in path.parts
        or (path.name == "manifest.json" and "checkpoints" in path.parts)
    )
