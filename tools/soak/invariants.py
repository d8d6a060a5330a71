"""What must hold after a storm, judged from the chain and from what the witness saw."""

from collections import Counter
from collections.abc import Callable
from itertools import combinations, groupby, pairwise
from pathlib import Path
from statistics import median

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.publish import ANCHOR_INTERVAL
from grail.localnet.plan import TRAINER, Node
from grail.protocol.constants import LOCAL
from grail.protocol.errors import GrailError
from grail.protocol.verdict import Outcome
from grail.validator.history import History
from tests.support.processes import survivors
from tools.soak.damage import CHECKPOINT
from tools.soak.network import KEPT_CHECKPOINTS, KEPT_MANIFESTS, STEP, VALIDATORS
from tools.soak.storm import Fault, Storm

RECOVERY = 3  # all work is back in this window after a fault's, or after the trainer's return
SETTLED = 10  # windows after which a process has all that it needs
LEAK_WINDOWS = 200  # a shorter run cannot show a leak
MEMORY_GROWTH = 1.1
FILES_GROWTH = 4
DISK_GROWTH = 1.25
MOST_MANIFESTS = max(KEPT_MANIFESTS, KEPT_CHECKPOINTS + ANCHOR_INTERVAL) + ANCHOR_INTERVAL


class Judge:
    """Each check returns its figures, and adds what it finds wrong to `broken`."""

    def __init__(self, storm: Storm, windows: int) -> None:
        self._storm, self._network, self._witness = storm, storm.network, storm.witness
        self._windows = range(1, windows + 1)
        self._sealed = {n: self._witness.subnet.sealed_miners(n * STEP) for n in self._windows}
        self.broken = list(storm.deaths)

    def figures(self) -> dict:
        storm = self._storm
        figures = {"windows": len(self._windows), "seconds": round(storm.seconds)}
        figures["faults"] = storm.counts()
        for check in (self._verdicts, self._pay, self._work, self._weights, self._resources):
            figures |= check()
        if left := survivors(storm.orphans, 10):
            self.broken.append(f"killed nodes left processes behind: {left}")
        return figures

    def _verdicts(self) -> dict:
        """No honest miner is failed or shunned, the cheat is unpaid, and validators agree."""
        witness, network, compared = self._witness, self._network, 0
        for (validator, number), versions in witness.reports.items():
            for report, miner in ((r, m) for r in versions for m in network.miners):
                hotkey, where = network.addresses[miner], f"{miner.label} in window {number}"
                if miner.cheat and report.weights.get(hotkey):
                    self.broken.append(f"{where} is paid by {validator.name}")
                if not miner.cheat and hotkey in report.gated:
                    self.broken.append(f"{where} is failed by {validator.name}")
        for number in self._windows:
            for hotkey in self._sealed[number]:
                audits = (self._audit(validator, number, hotkey) for validator in VALIDATORS)
                for one, other in combinations([a for a in audits if a and a.verdicts], 2):
                    compared += 1
                    if one.verdicts != other.verdicts:
                        self.broken.append(f"validators disagree on {hotkey} in window {number}")
        cheats = len(network.miners) - len(network.honest)
        if shunned := [number for number, count in witness.left_out.items() if count > cheats]:
            self.broken.append(f"the trainer left out an honest miner in windows {shunned}")
        return {"equal audits": compared}

    def _pay(self) -> dict:
        """Weights are what a validator's reports add up to, and the burn follows the owner."""
        network, checked, revisions = self._network, 0, Counter()
        [changed] = (fault.window for fault in self._storm.faults if fault.kind == "owner")
        span = 2 * LOCAL.history_windows + 1
        for validator in VALIDATORS:
            history = History(Path(":memory:"), LOCAL)
            lost = [f for f in self._storm.faults if f.node == validator]
            for number in self._windows:
                if not (versions := self._witness.reports.get((validator, number))):
                    continue
                report, where = versions[-1], f"{validator.name} in window {number}"
                history.record(report.window, report.miners, report.revision)
                revisions[report.revision] += 1
                owner = max(report.weights, key=report.weights.get)
                if number >= changed and owner != network.heir:
                    self.broken.append(f"{where} burns to the former owner")
                # A window is gone for good once both its report and the history are.
                made = self._back(validator, number + 1)
                kinds = {f.kind for f in lost if number - span <= f.window <= made}
                if not {"report", "state", "kill"} <= kinds:
                    checked += 1
                    due = history.weights(report.window, owner, network.addresses.values())
                    if any(abs(report.weights.get(h, 0) - w) > 1e-9 for h, w in due.items()):
                        self.broken.append(f"{where} has weights that its reports do not give")
            on_chain = self._witness.subnet.chain.weights(network.addresses[validator])
            if on_chain.get(len(network.nodes), 0) < LOCAL.burn - 0.01:
                self.broken.append(f"{validator.name} has left the weights {on_chain} on chain")
        if list(revisions) != self._storm.revisions:
            self.broken.append(f"the reports are of revisions {list(revisions)}")
        return {"reports with checked weights": checked, "reports by revision": dict(revisions)}

    def _work(self) -> dict:
        """A seal, a credit or a step is only ever lost to a recent fault that bears on it."""
        network, sealed, addresses = self._network, self._sealed, self._network.addresses
        manifests = list(self._witness.manifests.values())
        trained = {
            later.trained_through // STEP
            for earlier, later in pairwise(manifests)
            if later.step != earlier.step and later.trained_through
        }
        seals, audits, steps = [], [], []
        for miner in network.honest:
            hotkey = addresses[miner]
            seals.append(
                self._gaps(
                    f"{miner.name} has no seal",
                    {n: hotkey in sealed[n] for n in self._windows},
                    lambda f, miner=miner: (
                        self._hits_cache(f, miner) or (f.node == miner and f.kind == "down")
                    ),
                )
            )
            for validator in VALIDATORS:
                audits.append(
                    self._gaps(
                        f"{validator.name} does not credit {miner.name}",
                        {
                            n: self._is_credited(validator, n, hotkey)
                            for n in self._windows
                            if hotkey in sealed[n]
                        },
                        lambda f, miner=miner, validator=validator: (
                            self._hits_cache(f, validator)
                            or (f.node, f.kind) == (miner, "submission")
                        ),
                        reader=validator,
                    )
                )
        honest = {addresses[miner] for miner in network.honest}
        steps.append(
            self._gaps(
                "no step is published",
                {n: n in trained for n in self._windows if honest & sealed[n].keys()},
                lambda f: f.node == TRAINER or f.kind in ("submission", "store outage"),
                reader=TRAINER,
            )
        )
        figures = {}
        for name, results in (("seals", seals), ("credits", audits), ("steps", steps)):
            done, lost, longest = zip(*results, strict=True)
            figures[name] = {"done": sum(done), "lost": sum(lost), "longest gap": max(longest)}
            if 2 * sum(done) < len(results) * len(self._windows):
                self.broken.append(f"little work was done: {sum(done)} {name}")
        return figures

    def _gaps(
        self,
        lack: str,
        done: dict[int, bool],
        bears: Callable[[Fault], bool],
        reader: Node | None = None,
    ) -> tuple[int, int, int]:
        """Require a cause for each window's loss. Return the done, the lost and the longest gap.

        A `reader` works on a window in the next one, or when it is back from its downtime.
        """
        faults = [f for f in self._storm.faults if f.kind in CHECKPOINT or bears(f)]
        lost = [number for number, is_done in done.items() if not is_done]
        for number in lost:
            worked = self._back(reader, number + 1) if reader else number
            if not any(f.window <= worked and number < self._healed(f) for f in faults):
                self.broken.append(f"{lack} in window {number}, and no recent fault explains it")
        runs = groupby(enumerate(lost), lambda pair: pair[1] - pair[0])
        return len(done) - len(lost), len(lost), max((len(list(r)) for _, r in runs), default=0)

    def _healed(self, fault: Fault) -> int:
        """Return the first window that a fault must not cost."""
        if fault.kind in CHECKPOINT:
            return self._back(TRAINER, fault.window + 1) - 1 + RECOVERY
        return fault.window + (
            1 if fault.kind in ("down", "submission", "store outage") else RECOVERY
        )

    def _back(self, node: Node, number: int) -> int:
        """Return the first window, from this one on, in which a node was running."""
        while Fault(number, "down", node) in self._storm.faults:
            number += 1
        return number

    def _hits_cache(self, fault: Fault, node: Node) -> bool:
        cache = self._network.cache
        return fault.kind == "cache" and cache(fault.node) == cache(node)

    def _audit(self, validator: Node, number: int, hotkey: str):
        versions = self._witness.reports.get((validator, number), [])
        return next((a for r in reversed(versions) for a in r.miners if a.hotkey == hotkey), None)

    def _is_credited(self, validator: Node, number: int, hotkey: str) -> bool:
        """One rollout may be lost to drift. Any more would be a wrong verdict, and not a loss."""
        audit = self._audit(validator, number, hotkey)
        if not audit or audit.void or audit.shortfall or audit.credit is None:
            return False
        if audit.work is None:
            sealed = min(self._sealed[number][hotkey].sealed_groups, LOCAL.group_cap)
            is_underpaid = audit.credit < LOCAL.group_size * sealed - 1
        else:
            lost = {(v.group, v.slot) for v in audit.verdicts if v.outcome != Outcome.ACCEPTED}
            is_underpaid = len(lost) > 1 if lost else not 0 < audit.work == audit.credit
        if is_underpaid:
            self.broken.append(f"{validator.name} gave {hotkey} {audit.credit} in window {number}")
        return True

    def _weights(self) -> dict:
        """No published weight is further from the origin than the steps can have taken it."""
        witness, last = self._witness, self._windows[-1]
        feed = CheckpointFeed(witness.subnet, CheckpointCache(self._network.path / "newcomer"))
        try:
            newest = feed.fetch(feed.own()).manifest
            if newest.trained_through < (last - 1) * STEP:
                self.broken.append(f"nothing was published after block {newest.trained_through}")
        except GrailError as error:
            self.broken.append(f"a new node cannot fetch the last checkpoint: {error}")
        for digest, move in witness.moves.items():
            if move > 1:
                self.broken.append(f"step {witness.manifests[digest].step} has damaged weights")
        return {
            "checkpoints with checked weights": len(witness.moves),
            "furthest weight, over its limit": round(max(witness.moves.values()), 3),
        }

    def _resources(self) -> dict:
        """Each process's last windows against its first settled ones, and likewise the disk."""
        storm, manifests = self._storm, max(use.manifests for use in self._storm.disk)
        if manifests > MOST_MANIFESTS:
            self.broken.append(f"the trainer's bucket has held {manifests} manifests")
        if len(self._windows) < LEAK_WINDOWS:
            return {"most manifests": manifests, "leaks": f"not judged in under {LEAK_WINDOWS}"}
        worst_memory, worst_files, longest = 1.0, 0, 0
        unjudged = set(self._network.nodes)
        for (node, _), samples in storm.usage.items():
            longest, settled = max(longest, len(samples)), samples[SETTLED:]
            if len(settled) >= 2 * SETTLED:
                (memory, files), (later_memory, later_files) = (
                    map(median, zip(*part, strict=True))
                    for part in (settled[:SETTLED], settled[-SETTLED:])
                )
                unjudged.discard(node)
                worst_memory = max(worst_memory, later_memory / memory)
                worst_files = max(worst_files, later_files - files)
                if later_memory > MEMORY_GROWTH * memory or later_files > files + FILES_GROWTH:
                    self.broken.append(
                        f"{node.name} grew to {later_memory} bytes and {later_files} files"
                    )
        if unjudged:
            self.broken.append(f"too short to show a leak in {sorted(n.name for n in unjudged)}")
        quarter, levels = len(storm.disk) // 4, {}
        for measure in ("size", "entries"):
            second, last = levels[f"disk {measure} in the second and last quarter"] = [
                median(getattr(use, measure) for use in part)
                for part in (storm.disk[quarter : 2 * quarter], storm.disk[-quarter:])
            ]
            if last > DISK_GROWTH * second:
                self.broken.append(f"the disk's {measure} grew from {second} to {last}")
        return {
            "most manifests": manifests,
            "longest life in windows": longest,
            "worst memory growth": round(worst_memory, 3),
            "worst growth in open files": worst_files,
            **levels,
            "kB of records a window": round(storm.disk[-1].records / len(storm.disk) / 1e3),
        }
