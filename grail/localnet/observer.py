"""What happened in a run, read from the chain, the buckets and the nodes' events."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.checkpoint.manifest import Published
from grail.localnet.plan import TRAINER, VALIDATOR, Node, Plan, RunFolder
from grail.network.local.network import connect_local, local_store
from grail.ops.market import WindowMarket, find_grades
from grail.protocol.errors import MalformedError, MissingObjectError
from grail.protocol.verdict import Outcome
from grail.reports import MinerAudit, Report, read_report
from grail.telemetry.events import EventReader

_STAGES = ("mined", "sealed", "audited", "collected", "trained", "published")

log = logging.getLogger(__name__)


class Figures(BaseModel, allow_inf_nan=False):
    """What an observer takes from an event."""

    event: str
    window: int | None = None
    seconds: float | None = Field(None, ge=0)
    tokens: float = 0
    bytes: float = 0


@dataclass(frozen=True)
class WindowView:
    """One audited window of a run."""

    number: int  # from 1
    report: Report
    audits: dict[Node, MinerAudit]
    weights: dict[Node, float]
    reward: float | None  # mean over the honest miners' accepted or graded rollouts
    checkpoint_bytes: int  # what a node downloaded for it
    tokens_per_second: float | None  # of the honest miners together
    market: WindowMarket | None

    @property
    def awaits_grades(self) -> bool:
        return self.market is not None and self.market.trained is None


class Observer:
    """Reads a run, while it goes on or afterwards."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._folder = folder
        self._plan = plan
        self._subnet = connect_local(folder.path, folder.hotkey(TRAINER))
        self._feed = CheckpointFeed(self._subnet, CheckpointCache(folder.cache))
        self.addresses = {node: folder.hotkey(node).address for node in plan.nodes}
        # Each event and manifest is read once, or a run would cost the square of its windows.
        self._readers = {node: EventReader(folder.state(node)) for node in plan.nodes}
        self._events: dict[tuple[Node, str], dict[int | None, list[Figures]]] = defaultdict(dict)
        self._sizes: dict[str, int] = {}  # by digest

    def window(self, number: int) -> WindowView | None:
        """Read a window by its number, or return None if its report is not published yet."""
        window, validator = number * self._subnet.constants.window_blocks, self.addresses[VALIDATOR]
        try:
            report = read_report(local_store(self._folder.path, validator), validator, window)
        except MissingObjectError:
            return None
        except MalformedError as error:
            raise MalformedError(f"cannot read the report of window {window}: {error}") from None
        miners = {self.addresses[node]: node for node in self._plan.miner_nodes}
        audits = {miners[audit.hotkey]: audit for audit in report.miners if audit.hotkey in miners}
        rewards = [
            verdict.reward
            for node, audit in audits.items()
            for verdict in audit.verdicts
            if not node.cheat and verdict.outcome == Outcome.ACCEPTED and verdict.reward is not None
        ]
        trainer, grades = self.addresses[TRAINER], None
        if report.market and (grades := find_grades(self._subnet.store, trainer, window)):
            honest = (grades.miners.get(h, ()) for h, node in miners.items() if not node.cheat)
            rewards = [reward for groups in honest for group in groups for reward in group.rewards]
        rates = {
            node: event.tokens / event.seconds
            for node in miners.values()
            for event in self.events([node], "mined", window)
            if not node.cheat and event.seconds
        }
        return WindowView(
            number=number,
            report=report,
            audits=audits,
            weights={node: report.weights.get(hotkey, 0.0) for hotkey, node in miners.items()},
            reward=fmean(rewards) if rewards else None,
            checkpoint_bytes=self._download_size(report.checkpoint),
            tokens_per_second=sum(rates.values()) or None,
            market=WindowMarket.of(report, grades),
        )

    def events(self, nodes: Iterable[Node], name: str, window: int | None = None) -> list[Figures]:
        """Return these nodes' events of one stage, in one window or in all."""
        found = []
        for node in nodes:
            self._read_events(node)
            by_window = self._events[node, name]
            for each in by_window if window is None else [window]:
                found += by_window.get(each, [])
        return found

    def _read_events(self, node: Node) -> None:
        for record in self._readers[node].new():
            if record["event"] in _STAGES:
                try:
                    event = Figures.model_validate(record)
                except ValidationError:
                    log.warning("leaving out a damaged line of %s", self._readers[node].path)
                else:
                    self._events[node, event.event].setdefault(event.window, []).append(event)

    def _download_size(self, digest: str) -> int:
        """Return a checkpoint's size for a node that holds its parent, or 0 if it is pruned."""
        if digest not in self._sizes:
            for published in self._feed.own().surviving():
                if published.link.digest in self._sizes:
                    break
                self._sizes[published.link.digest] = published.manifest.download_size
        return self._sizes.get(digest, 0)

    def checkpoints(self) -> list[Published]:
        """Return the announced checkpoints, oldest first, without any that are pruned."""
        found = list(self._feed.own())[::-1]
        if found[0].manifest.parent:
            raise MissingObjectError("the manifest of the first checkpoint is missing or damaged")
        return found

    def fetch(self, published: Published) -> Checkpoint:
        """Fetch an announced checkpoint into the run's cache."""
        return self._feed.fetch(self._feed.own().back_to(published.link))

    def miner_summary(self, node: Node, windows: list[WindowView]) -> dict[str, Any]:
        """Return a miner's entry in the summary."""
        audits = [view.audits[node] for view in windows if node in view.audits]
        failures = [audit.failure for audit in audits if audit.failure]
        reasons = Counter(breach.check for audit in audits for breach in audit.breaches())
        reasons.update({failure.check for failure in failures} - reasons.keys())
        reasons += Counter(unsealed=len(windows) - len(audits))
        chain = self._subnet.chain
        uid = chain.metagraph(chain.head()).neurons[self.addresses[node]].uid
        return {
            "name": node.name,
            "hotkey": self.addresses[node],
            "cheat": node.cheat,
            "accepted": sum(audit.count(Outcome.ACCEPTED) for audit in audits),
            "rejected": sum(audit.count(Outcome.REJECTED) for audit in audits),
            "work": sum(audit.work or 0 for audit in audits),
            "reasons": dict(reasons.most_common()),
            "failed_windows": len(failures),
            "last_failure": str(failures[-1]) if failures else None,
            "weight": chain.weights(self.addresses[VALIDATOR]).get(uid, 0.0),
        }
